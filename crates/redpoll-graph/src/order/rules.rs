//! Lists the heuristics, with their options, from which candidate orders are made.
//!
//! Both lists were chosen by a search for the fewest and smallest misses of the target for live
//! bytes, on the shapes of `benchmarks/orders.py` and on its random expressions of the seeds 1000
//! to 2399. The benchmark itself measures other seeds.

#[derive(Clone, Copy)]
pub(super) struct OrderRule {
    /// The index of the model whose sizes the heuristic uses.
    pub(super) model: usize,
    pub(super) method: OrderMethod,
    /// How to derive a second candidate from the first.
    pub(super) revision: Option<OrderRevision>,
}

/// The model with the high estimate of each size.
const HIGH: usize = 0;
/// The model in which all results are equally large. Only the first order has it.
const EQUAL: usize = 2;

#[derive(Clone, Copy)]
pub(super) enum OrderMethod {
    DepthFirst(DepthFirstOptions),
    Sweep { priority: SweepPriority, ascending: bool },
}

#[derive(Clone, Copy)]
pub(super) enum OrderRevision {
    Eager,
    Postpone,
}

/// How a depth-first walk chooses its next task.
#[derive(Clone, Copy)]
pub(super) struct DepthFirstOptions {
    /// Whether to work first on the input with the largest retained size, and only then by weight.
    /// Weight alone goes through a grid row by row, where the retained size would lead round its
    /// edge.
    pub(super) by_retained: bool,
    /// A task whose inputs have yet to run gets a detour if it retains this many times its own
    /// size.
    pub(super) detour: f32,
    /// Whether to begin with the final task that needs the least.
    pub(super) light_first: bool,
    /// Whether the lower number wins a tie.
    pub(super) ascending: bool,
}

/// Which of the waiting readers a sweep serves first.
#[derive(Clone, Copy)]
pub(super) enum SweepPriority {
    Oldest,
    Newest,
    /// The one that needs the fewest tasks, and of those the oldest.
    Lightest,
}

const LIGHT_FIRST: OrderMethod = OrderMethod::DepthFirst(DepthFirstOptions {
    by_retained: true,
    detour: 0.999,
    light_first: true,
    ascending: true,
});
const FEW_DETOURS: OrderMethod = OrderMethod::DepthFirst(DepthFirstOptions {
    by_retained: true,
    detour: 1.9,
    light_first: false,
    ascending: false,
});
const ROW_BY_ROW: OrderMethod = OrderMethod::DepthFirst(DepthFirstOptions {
    by_retained: false,
    detour: f32::INFINITY,
    light_first: false,
    ascending: true,
});
const OLDEST: OrderMethod =
    OrderMethod::Sweep { priority: SweepPriority::Oldest, ascending: false };
const NEWEST: OrderMethod = OrderMethod::Sweep { priority: SweepPriority::Newest, ascending: true };
const LIGHTEST: OrderMethod =
    OrderMethod::Sweep { priority: SweepPriority::Lightest, ascending: false };

/// For the first order, whose sizes are guessed. The earlier wins a tie.
///
/// A forest gets only the first rule, which must be depth-first, to visit the heaviest input first.
/// Dask's own tests also expect the first rule to break ties towards the higher number.
pub(super) const FOR_GUESSED_SIZES: [OrderRule; 7] = [
    OrderRule { model: EQUAL, method: FEW_DETOURS, revision: None },
    OrderRule { model: HIGH, method: OLDEST, revision: None },
    OrderRule { model: EQUAL, method: NEWEST, revision: None },
    OrderRule { model: EQUAL, method: ROW_BY_ROW, revision: Some(OrderRevision::Eager) },
    OrderRule { model: EQUAL, method: LIGHTEST, revision: None },
    OrderRule { model: EQUAL, method: LIGHT_FIRST, revision: None },
    OrderRule { model: HIGH, method: FEW_DETOURS, revision: Some(OrderRevision::Eager) },
];

/// The rules that are tried when a running graph is ordered again. The earlier wins a tie.
pub(super) const FOR_MEASURED_SIZES: [OrderRule; 5] = [
    OrderRule { model: HIGH, method: NEWEST, revision: Some(OrderRevision::Postpone) },
    OrderRule { model: HIGH, method: OLDEST, revision: None },
    OrderRule { model: HIGH, method: LIGHT_FIRST, revision: Some(OrderRevision::Eager) },
    OrderRule { model: HIGH, method: LIGHTEST, revision: None },
    OrderRule { model: HIGH, method: FEW_DETOURS, revision: Some(OrderRevision::Postpone) },
];
