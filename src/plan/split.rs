//! Which device runs each op, and which values pass between them.
//!
//! Throughout, the head counts as one more op, after the graph's own.

use std::ops::Range;

use crate::graph::{Graph, Op, ValueId};

/// Where an op runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    Gpu(usize),
    Host,
}

/// Consecutive ops of one site. Values travel by way of the host, so only a GPU's legs take and give any.
#[derive(Clone, Debug)]
pub(crate) struct Leg {
    pub site: Site,
    pub ops: Range<usize>,
    /// Copied to the GPU before its ops.
    pub takes: Vec<ValueId>,
    /// Copied from it after them.
    pub gives: Vec<ValueId>,
}

/// A step's way through the devices.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tour {
    pub sites: Vec<Site>,
    pub legs: Vec<Leg>,
}

impl Tour {
    /// Ops that have neither matrices nor memory do not keep to `sites`: they stay on a GPU if a neighbour is there.
    pub(super) fn new(graph: &Graph, mut sites: Vec<Site>) -> Self {
        let follows = |at: usize| matches!(graph.ops.get(at), Some(Op::Blend(_) | Op::Route(_)));
        for at in (1..graph.ops.len()).filter(|&at| follows(at)) {
            let next = (at..sites.len()).find(|&next| !follows(next)).unwrap_or(at);
            sites[at] = sites[if sites[at - 1] == Site::Host { next } else { at - 1 }];
        }

        let mut legs = Vec::<Leg>::new();
        // For each value: the leg that last wrote it, and the sites that have what it wrote.
        let mut copies = vec![(0, Vec::new()); graph.widths.len()];
        for (at, &site) in sites.iter().enumerate() {
            match legs.last_mut().filter(|leg| leg.site == site) {
                Some(leg) => leg.ops.end += 1,
                None => legs.push(Leg { site, ops: at..at + 1, takes: Vec::new(), gives: Vec::new() }),
            }
            let (inputs, output) = graph.ops.get(at).map(Op::values).unzip();
            let (inputs, here) = (inputs.unwrap_or([Some(graph.head.input), None]), legs.len() - 1);
            for value in inputs.into_iter().chain([output]).flatten() {
                let (writer, holders) = &mut copies[value.0];
                for (holder, is_give) in [(Site::Host, true), (site, false)] {
                    if !holders.is_empty() && !holders.contains(&site) && !holders.contains(&holder) {
                        if is_give { &mut legs[*writer].gives } else { &mut legs[here].takes }.push(value);
                        holders.push(holder);
                    }
                }
            }
            if let Some(output) = output {
                copies[output.0] = (here, vec![site]);
            }
        }
        Self { sites, legs }
    }

    pub(crate) fn head(&self) -> Site {
        self.sites[self.sites.len() - 1]
    }

    /// The graph's own ops that run at `site`, with their numbers.
    pub(crate) fn ops_at<'a>(&'a self, graph: &'a Graph, site: Site) -> impl Iterator<Item = (usize, &'a Op)> + Clone {
        graph.ops.iter().enumerate().filter(move |&(at, _)| self.sites[at] == site)
    }

    /// Whether steps can follow each other through the GPUs, as on an assembly line: each is visited once, and the
    /// host holds no value for longer than it takes to pass it on.
    #[cfg(not(target_family = "wasm"))]
    pub(crate) fn is_a_line(&self) -> bool {
        let legs = &self.legs[usize::from(self.legs[0].site == Site::Host)..];
        let in_order = legs.is_sorted_by(|a, b| matches!((a.site, b.site), (Site::Gpu(a), Site::Gpu(b)) if a < b));
        in_order && legs.array_windows().all(|[a, b]| b.takes.iter().all(|value| a.gives.contains(value)))
    }
}

/// How a model is shared out.
#[derive(Clone, Debug, Default)]
pub(crate) struct Split {
    /// Every op where its weights are.
    pub resident: Tour,
    /// For a large prefill: the host's matrices pass through a window on a GPU, which multiplies by them.
    pub streamed: Option<Tour>,
    /// The fewest tokens that repay streaming.
    pub threshold: usize,
}

impl Split {
    /// Whether the first GPU does everything.
    pub(crate) fn is_whole(&self) -> bool {
        self.resident.sites.iter().all(|&site| site == Site::Gpu(0))
    }

    pub(crate) fn tours(&self) -> impl Iterator<Item = &Tour> + Clone {
        [&self.resident].into_iter().chain(&self.streamed)
    }

    /// Whether `site` ever runs op `at`.
    pub(crate) fn visits(&self, site: Site, at: usize) -> bool {
        self.tours().any(|tour| tour.sites[at] == site)
    }
}
