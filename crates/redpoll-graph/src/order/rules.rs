//! What a pass does where no choice is right for all graphs.

#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub(super) prefer: Prefer,
    /// The pull that is worth a detour to a task whose inputs have yet to run.
    pub(super) detour: f32,
    /// Whether to begin with the final task that needs the least.
    pub(super) light_first: bool,
    /// Whether the lower number wins a tie.
    pub(super) ascending: bool,
}

/// Which of a task's inputs to work on first: the one with the most of this, then of the other.
#[derive(Clone, Copy)]
pub(super) enum Prefer {
    Pull,
    Weight,
    /// This goes through a grid row by row, where the pull would lead round its edge.
    WeightAlone,
}

/// Chosen one after another from all combinations, on some hundreds of graphs of Dask's arrays: each for
/// lowering the most peaks that those before it left high. The earlier wins a tie.
pub(super) const RULES: [Rule; 6] = [
    Rule { prefer: Prefer::Pull, detour: 1.9, light_first: false, ascending: false },
    Rule { prefer: Prefer::WeightAlone, detour: 1.001, light_first: true, ascending: true },
    Rule { prefer: Prefer::Pull, detour: f32::INFINITY, light_first: true, ascending: false },
    Rule { prefer: Prefer::Weight, detour: 1.9, light_first: false, ascending: true },
    Rule { prefer: Prefer::Weight, detour: 0.999, light_first: false, ascending: false },
    Rule { prefer: Prefer::WeightAlone, detour: 1.9, light_first: false, ascending: false },
];
