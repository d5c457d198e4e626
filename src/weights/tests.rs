use pollster::block_on;

use super::*;
use crate::model::Model;
use crate::synthetic::{Mix, Scaling, Shape, Synthetic};

const F16: Mix = Mix::Only(Format::F16);

/// A synthetic file to damage.
#[derive(Clone)]
struct File {
    bytes: Vec<u8>,
    graph: Graph,
}

impl File {
    fn new(shape: Shape, mix: Mix) -> Self {
        let mut bytes = Vec::new();
        Synthetic::new(shape, mix).write(&mut bytes).unwrap();
        Self { graph: block_on(Model::from_bytes(bytes.clone())).unwrap().graph().unwrap(), bytes }
    }

    fn weight(&self, name: &str) -> &Weight {
        self.graph.weights.iter().find(|weight| weight.tensor.name == name).unwrap()
    }

    fn rows(&mut self, name: &str, rows: Range<usize>) -> &mut [u8] {
        let span = self.weight(name).tensor.regions()[0].span(rows);
        &mut self.bytes[span.start as usize..span.end as usize]
    }

    /// Reads everything, as an executor does.
    fn load(&self) -> Result<()> {
        block_on(async {
            let weights = Model::from_bytes(self.bytes.clone()).await?.weights(|_, _| {}).await?;
            for weight in &self.graph.weights {
                for first in (0..weight.tensor.rows).step_by(1024) {
                    weights.rows(weight, first..weight.tensor.rows.min(first + 1024)).await?;
                }
            }
            Ok(())
        })
    }

    #[track_caller]
    fn assert_refused(&self, expected: &str) {
        let message = self.load().unwrap_err().to_string();
        assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    }
}

#[test]
fn a_nan_in_any_format_is_an_error_that_names_the_tensor() {
    for &format in Format::ALL {
        let mut file = File::new(Shape { layers: 1, ..Shape::TINY }, Mix::Only(format));
        file.load().unwrap();
        file.rows("blk.0.ffn_up.weight", 300..301)[..format.block_bytes()].fill(0xff);
        file.assert_refused("tensor blk.0.ffn_up.weight holds a NaN");
    }
}

#[test]
fn a_zero_tail_of_any_length_is_refused() {
    let mut rng = fastrand::Rng::with_seed(3);
    for (tied, mix) in [(false, F16), (false, Mix::Q4_K_M), (true, Mix::Q4_0)] {
        let sound = File::new(Shape { tied, layers: 1, ..Shape::TINY }, mix);
        let last = sound
            .graph
            .weights
            .iter()
            .map(|weight| &weight.tensor)
            .max_by_key(|tensor| tensor.regions()[0].offset)
            .unwrap();
        for bits in 7..18 {
            let mut file = sound.clone();
            // A cut within a few bytes of a row's end passes for padding, unless it takes many rows.
            let (tail, row) = (rng.usize(1 << bits..2 << bits), last.row_bytes());
            let tail = if tail < 8192 && tail % row < 32 { tail + 32 } else { tail };
            file.bytes.iter_mut().rev().take(tail).for_each(|byte| *byte = 0);
            file.assert_refused("unfinished download: tensor ");
        }
    }
}

#[test]
fn whole_zero_rows_at_the_end_are_padding_only_while_they_are_few() {
    let mut file = File::new(Shape::TINY, F16);
    file.rows("output.weight", 504..512).fill(0);
    file.load().unwrap();
    file.rows("output.weight", 400..512).fill(0);
    file.assert_refused("tensor output.weight ends in 5734");
    // The same rows, when no ordinary token has them.
    block_on(Weights::open(vec![Source::memory(file.bytes.clone())], &file.graph, Some(400))).map(drop).unwrap();
}

#[test]
fn holes_in_the_middle_are_refused() {
    let sound = File::new(Shape::TINY, F16);
    for (name, rows) in [("blk.0.ffn_norm.weight", 0..1), ("blk.1.attn_k.weight", 0..128)] {
        let mut file = sound.clone();
        file.rows(name, rows).fill(0);
        file.assert_refused(&format!("tensor {name} is all zeros"));
    }
    for hole in [1000..1000 + (64 << 10), 0..100_000, 100_000..512 * 512] {
        let mut file = sound.clone();
        file.rows("blk.0.ffn_up.weight", 0..512)[hole].fill(0);
        file.assert_refused("tensor blk.0.ffn_up.weight has a hole");
    }
}

#[test]
fn zero_rows_columns_and_biases_are_legitimate() {
    let mut file = File::new(Shape { biases: true, ..Shape::TINY }, F16);
    file.rows("token_embd.weight", 300..512).fill(0);
    file.rows("blk.0.ffn_up.weight", 0..256).fill(0);
    file.rows("blk.1.ffn_down.bias", 0..1).fill(0);
    for name in ["blk.1.ffn_gate.weight", "output.weight"] {
        for row in file.rows(name, 0..512).chunks_mut(512) {
            row[..64].fill(0);
            row[384..].fill(0);
        }
        file.rows(name, 100..300).fill(0);
    }
    file.load().unwrap();
}

#[test]
fn quantizing_stays_close_and_refuses_what_overflows() {
    let mut file = File::new(Shape::TINY, Mix::Only(Format::BF16));
    let name = "blk.0.attn_q.weight";
    let decoded = |file: &File, format| -> Result<Vec<f32>> {
        let (weight, mut values) = (Weight { format, ..file.weight(name).clone() }, vec![0.0; 4 * 256]);
        quant::decode(format, &block_on(Weights::from_bytes(file.bytes.clone()).rows(&weight, 3..7))?, &mut values);
        Ok(values)
    };
    let exact = decoded(&file, Format::BF16).unwrap();
    let largest = exact.iter().fold(0.0, |most, value| value.abs().max(most));
    for (format, step) in [(Format::F32, 0.0), (Format::Q8_0, largest / 127.0), (Format::Q4_0, largest / 7.9)] {
        let values = decoded(&file, format).unwrap();
        assert!(values.iter().zip(&exact).all(|(value, exact)| (value - exact).abs() <= step), "{format}");
    }
    file.rows(name, 3..4)[..2].copy_from_slice(&half::bf16::from_f32(1e20).to_le_bytes());
    assert!(decoded(&file, Format::Q8_0).unwrap_err().to_string().contains("too large for Q8_0"));
}

#[test]
fn divisors_lower_the_slow_frequencies_and_must_be_positive() {
    let mut file =
        File::new(Shape { rope_scaling: Scaling::Llama3 { factor: 8.0, original: 512 }, ..Shape::TINY }, F16);
    let crate::graph::Op::RopeStore(crate::graph::RopeStore { rope, .. }) = file.graph.ops[2].clone() else {
        panic!("no RoPE")
    };
    let frequencies = |file: &File| block_on(Weights::from_bytes(file.bytes.clone()).frequencies(&file.graph, &rope));
    let scaled = frequencies(&file).unwrap();
    assert_eq!((scaled[0], scaled[31]), (1.0, rope.frequencies[31] / 8.0));
    file.rows("rope_freqs.weight", 0..1)[..4].fill(0);
    assert!(frequencies(&file).unwrap_err().to_string().contains("rope_freqs.weight"));
}

#[test]
fn released_rows_read_the_same_again() {
    let (file, folder) = (File::new(Shape::TINY, F16), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.gguf");
    std::fs::write(&path, &file.bytes).unwrap();
    let weights = block_on(async { Model::open(&path).await?.weights(|_, _| {}).await }).unwrap();
    let weight = file.weight("output.weight");
    let held = block_on(weights.rows(weight, 0..512)).unwrap();
    weights.release(weight, 3..512);
    assert!(file.bytes.ends_with(&held));
}

#[test]
fn any_rows_of_a_view_are_those_that_it_describes() {
    use crate::graph::{Map, Pick};
    type Expected<'a> = &'a dyn Fn(usize, usize) -> f32;
    // Each stored value is its own index, plus one.
    let weights = Weights::from_bytes((1..=48u8).flat_map(|value| f32::from(value).to_le_bytes()).collect());
    let tensor = |first: u64, rows, cols| crate::file::Tensor {
        name: "t".into(),
        format: Format::F32,
        rows,
        cols,
        file: 0,
        offset: 4 * first,
    };
    let stack = View::stack(vec![tensor(24, 6, 4).into(), tensor(0, 6, 4).into()]);
    let [_, picked] = Pick::parts([1, 2]);
    let stacked = |row: usize, col: usize| ((row + 6) % 12 * 4 + col + 1) as f32;
    let turned = |row: usize, col: usize| (row / 6 * 24 + col * 6 + row % 6 + 1) as f32;
    let views: [(View, Expected); 4] = [
        (stack.pick(picked), &|row, col| stacked(row / 2 * 3 + 1 + row % 2, col)),
        (View::transposed(tensor(0, 8, 6), 2), &turned),
        (stack.clone().vector(Map::PlusOne), &|_, col| stacked(col / 4, col % 4) + 1.0),
        (stack, &stacked),
    ];
    for (tensor, expected) in views {
        let weight = Weight { tensor, format: Format::F32 };
        let View { rows, cols, .. } = weight.tensor;
        for range in (0..rows).flat_map(|first| (first..=rows).map(move |end| first..end)) {
            let read: Vec<f32> = bytemuck::pod_collect_to_vec(&block_on(weights.rows(&weight, range.clone())).unwrap());
            let cells = range.flat_map(|row| (0..cols).map(move |col| (row, col)));
            assert_eq!(read, cells.map(|(row, col)| expected(row, col)).collect::<Vec<_>>());
        }
    }
}

#[test]
fn one_expert_and_a_centred_norm_may_be_all_zeros() {
    use crate::graph::{Builder, Head, Map, Matrix};
    let open = |zeroed: Range<usize>, map| {
        let tensor = |at: u64, rows| {
            View::from(crate::file::Tensor {
                name: "t".into(),
                format: Format::F32,
                rows,
                cols: 16,
                file: 0,
                offset: 64 * at,
            })
        };
        let mut builder = Builder::default();
        builder.vector(tensor(0, 1).vector(map));
        let weight = builder.matrix(View::stack((0..6).map(|expert| tensor(1 + 8 * expert, 8)).collect()));
        let input = builder.embed(weight);
        let graph = builder.finish(Head { input, norm: None, matrix: Matrix::from(weight), cap: None });
        let mut bytes = vec![1; 64 * 49];
        bytes[64 * zeroed.start..64 * zeroed.end].fill(0);
        block_on(Weights::open(vec![Source::memory(bytes)], &graph, None)).is_ok()
    };
    assert!(open(0..1, Map::PlusOne) && !open(0..1, Map::Same));
    assert!(open(9..17, Map::Same) && open(41..49, Map::Same));
    assert!(!open(9..49, Map::Same) && !open(37..49, Map::Same));
}
