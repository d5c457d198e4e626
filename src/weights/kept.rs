//! The matrices that stay on the host beside a GPU. They are used where they lie, in the mapped file.

use std::collections::HashMap;
use std::ops::Range;

use super::Weights;
use crate::error::Result;
use crate::graph::{Graph, Origin, View, Weight, WeightId};

/// About how many bytes are checked, or converted, at a time.
const PIECE: usize = 4 << 20;

/// Matrices in the files' layout, checked for damage.
pub(crate) struct Kept {
    weights: Weights,
    /// Each with a copy, if no file has its rows as they are needed.
    matrices: HashMap<WeightId, (Weight, Option<Vec<u8>>)>,
}

impl Kept {
    /// Reads each matrix once. `progress` hears of the bytes done.
    pub(crate) async fn load(
        graph: &Graph,
        weights: &Weights,
        ids: impl Iterator<Item = WeightId>,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Self> {
        let (mut matrices, mut done) = (HashMap::new(), 0);
        for id in ids {
            let weight = graph.weight(id);
            let in_place = weight.format == weight.tensor.format && weights.run(&weight.tensor, 0).is_some();
            let mut copy = (!in_place).then(|| Vec::with_capacity(weight.bytes() as usize));
            let (rows, step) = (weight.tensor.rows, PIECE.div_ceil(weight.tensor.row_bytes()));
            for rows in (0..rows).step_by(step).map(|first| first..rows.min(first + step)) {
                let bytes = weights.rows(weight, rows.clone()).await?;
                if let Some(copy) = &mut copy {
                    copy.extend_from_slice(&bytes);
                    weights.release(weight, rows);
                }
                done += bytes.len() as u64;
                progress(done);
            }
            matrices.insert(id, (weight.clone(), copy));
        }
        Ok(Self { weights: weights.clone(), matrices })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.matrices.values().map(|(weight, _)| weight.bytes()).sum()
    }

    /// Some rows of one of the matrices.
    pub(crate) fn rows(&self, id: WeightId, rows: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let (weight, copy) = &self.matrices[&id];
        let (size, mut run) = (weight.format.bytes(weight.tensor.cols as u64) as usize, &[][..]);
        rows.map(move |row| {
            if run.is_empty() {
                let copied = copy.as_ref().map(|copy| &copy[row * size..]);
                run = copied.or_else(|| self.weights.run(&weight.tensor, row)).unwrap_or_default();
            }
            run.split_off(..size).expect("loading read every row")
        })
    }
}

impl Weights {
    /// A view's rows from `row` on, as far as they lie together in memory. `None` if they must be read or made.
    fn run(&self, view: &View, row: usize) -> Option<&[u8]> {
        match &*view.origin {
            Origin::Stored(tensor) => {
                let at = |row: usize| (tensor.offset + row as u64 * tensor.row_bytes()) as usize;
                self.sources[tensor.file].in_memory()?.get(at(row)..at(tensor.rows))
            }
            Origin::Stack(parts) => self.run(&parts[row / parts[0].rows], row % parts[0].rows),
            Origin::Pick(inner, pick) => {
                let run = self.run(inner, pick.source(row))?;
                Some(&run[..run.len().min((pick.count - row % pick.count) * view.row_bytes())])
            }
            Origin::Transposed(_) | Origin::Mxfp4 { .. } | Origin::Values(..) => None,
        }
    }
}
