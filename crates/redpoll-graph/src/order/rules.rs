//! What a try at an order does where no choice is right for all graphs.
//!
//! Both lists were chosen by a search for the fewest and smallest misses of the target for live bytes,
//! on the shapes of `benchmarks/orders.py` and on its random expressions of the seeds 1000 to 2399.
//! The benchmark itself measures other seeds.

#[derive(Clone, Copy)]
pub(super) struct Rule {
    /// The index of the model whose sizes steer the try.
    pub(super) model: usize,
    pub(super) method: Method,
    /// How to make a second try of the first.
    pub(super) revision: Option<Revision>,
}

/// The model with the high estimate of each size.
const HIGH: usize = 0;
/// The model in which all results are equally large. Only the first order has it.
const EQUAL: usize = 2;

#[derive(Clone, Copy)]
pub(super) enum Method {
    Pass(Steering),
    Sweep { serve: Serve, ascending: bool },
}

#[derive(Clone, Copy)]
pub(super) enum Revision {
    Eager,
    Polish,
}

/// Where a pass goes.
#[derive(Clone, Copy)]
pub(super) struct Steering {
    /// Whether to work first on the input with the most pull, and only then by weight. Weight alone
    /// goes through a grid row by row, where the pull would lead round its edge.
    pub(super) by_pull: bool,
    /// The pull, over a task's size, that is worth a detour to a task whose inputs have yet to run.
    pub(super) detour: f32,
    /// Whether to begin with the final task that needs the least.
    pub(super) light_first: bool,
    /// Whether the lower number wins a tie.
    pub(super) ascending: bool,
}

/// Which of the waiting readers a sweep serves first.
#[derive(Clone, Copy)]
pub(super) enum Serve {
    Oldest,
    Newest,
    /// The one that needs the fewest tasks, and of those the oldest.
    Lightest,
}

const LIGHT_FIRST: Method =
    Method::Pass(Steering { by_pull: true, detour: 0.999, light_first: true, ascending: true });
const FEW_DETOURS: Method =
    Method::Pass(Steering { by_pull: true, detour: 1.9, light_first: false, ascending: false });
const ROW_BY_ROW: Method = Method::Pass(Steering {
    by_pull: false,
    detour: f32::INFINITY,
    light_first: false,
    ascending: true,
});
const OLDEST: Method = Method::Sweep { serve: Serve::Oldest, ascending: false };
const NEWEST: Method = Method::Sweep { serve: Serve::Newest, ascending: true };
const LIGHTEST: Method = Method::Sweep { serve: Serve::Lightest, ascending: false };

/// For the first order, whose sizes are guessed. The earlier wins a tie.
///
/// A forest gets only the first try. That must be a pass, which turns to the heaviest input first.
/// Dask's own tests also expect the first try to break ties towards the higher number.
pub(super) const FOR_GUESSED_SIZES: [Rule; 7] = [
    Rule { model: EQUAL, method: FEW_DETOURS, revision: None },
    Rule { model: HIGH, method: OLDEST, revision: None },
    Rule { model: EQUAL, method: NEWEST, revision: None },
    Rule { model: EQUAL, method: ROW_BY_ROW, revision: Some(Revision::Eager) },
    Rule { model: EQUAL, method: LIGHTEST, revision: None },
    Rule { model: EQUAL, method: LIGHT_FIRST, revision: None },
    Rule { model: HIGH, method: FEW_DETOURS, revision: Some(Revision::Eager) },
];

/// For a new plan of a running graph. The earlier wins a tie.
pub(super) const FOR_MEASURED_SIZES: [Rule; 5] = [
    Rule { model: HIGH, method: NEWEST, revision: Some(Revision::Polish) },
    Rule { model: HIGH, method: OLDEST, revision: None },
    Rule { model: HIGH, method: LIGHT_FIRST, revision: Some(Revision::Eager) },
    Rule { model: HIGH, method: LIGHTEST, revision: None },
    Rule { model: HIGH, method: FEW_DETOURS, revision: Some(Revision::Polish) },
];
