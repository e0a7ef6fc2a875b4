//! A strategy's name and options, from text and back.

use std::fmt;
use std::str::FromStr;

use redpoll_sys::text;

use super::custom::{self, StepFn};
use crate::kernel::Rule;
use crate::{Error, Result};

/// A rule for combining updates, parsed from `name` or `name:key=value,...`. The default is FedAvg.
#[derive(Clone)]
pub struct Strategy {
    name: String,
    /// Every option, given or not.
    pub(super) options: Vec<(String, f64)>,
    pub(super) kind: Kind,
}

#[derive(Clone)]
pub(super) enum Kind {
    Mean,
    Optimiser(Rule),
    Scaffold,
    FedNova,
    Median,
    TrimmedMean { trim: f64 },
    Krum { faulty: usize, keep: usize },
    Bulyan { faulty: usize },
    Custom(StepFn),
}

struct BuiltIn {
    name: &'static str,
    defaults: &'static [(&'static str, f64)],
    /// Takes the options in the order of `defaults`.
    kind: fn(&[f64]) -> Kind,
}

const BUILT_IN: &[BuiltIn] = &[
    BuiltIn { name: "fedavg", defaults: &[], kind: |_| Kind::Mean },
    BuiltIn { name: "fedprox", defaults: &[("mu", 0.01)], kind: |_| Kind::Mean },
    BuiltIn {
        name: "fedavgm",
        defaults: &[("lr", 1.0), ("momentum", 0.9)],
        kind: |o| Kind::Optimiser(Rule::Momentum { lr: o[0], momentum: o[1] }),
    },
    BuiltIn {
        name: "fedadam",
        defaults: &[("lr", 0.1), ("beta1", 0.9), ("beta2", 0.99), ("tau", 1e-3)],
        kind: |o| Kind::Optimiser(Rule::Adam { lr: o[0], beta1: o[1], beta2: o[2], tau: o[3] }),
    },
    BuiltIn {
        name: "fedyogi",
        defaults: &[("lr", 0.01), ("beta1", 0.9), ("beta2", 0.99), ("tau", 1e-3)],
        kind: |o| Kind::Optimiser(Rule::Yogi { lr: o[0], beta1: o[1], beta2: o[2], tau: o[3] }),
    },
    BuiltIn {
        name: "fedadagrad",
        defaults: &[("lr", 0.1), ("tau", 1e-3)],
        kind: |o| Kind::Optimiser(Rule::Adagrad { lr: o[0], tau: o[1] }),
    },
    BuiltIn {
        name: "diloco",
        defaults: &[("lr", 0.7), ("momentum", 0.9)],
        kind: |o| Kind::Optimiser(Rule::Nesterov { lr: o[0], momentum: o[1] }),
    },
    BuiltIn { name: "scaffold", defaults: &[], kind: |_| Kind::Scaffold },
    BuiltIn { name: "fednova", defaults: &[], kind: |_| Kind::FedNova },
    BuiltIn { name: "median", defaults: &[], kind: |_| Kind::Median },
    BuiltIn {
        name: "trimmed-mean",
        defaults: &[("trim", 0.2)],
        kind: |o| Kind::TrimmedMean { trim: o[0] },
    },
    BuiltIn {
        name: "krum",
        defaults: &[("faulty", 0.0), ("keep", 1.0)],
        kind: |o| Kind::Krum { faulty: o[0] as usize, keep: o[1] as usize },
    },
    BuiltIn {
        name: "bulyan",
        defaults: &[("faulty", 0.0)],
        kind: |o| Kind::Bulyan { faulty: o[0] as usize },
    },
];

/// Krum and Bulyan keep a distance for each two updates: 1 GiB at this many.
const MAX_COMPARED: usize = 16_384;

/// These names were free in the first release, so a program may register them. Its own strategy
/// then takes precedence.
const FREE_IN_THE_FIRST_RELEASE: [&str; 3] = ["scaffold", "fednova", "diloco"];

/// Whether no strategy of the user's may have this name.
pub(super) fn is_reserved(name: &str) -> bool {
    BUILT_IN.iter().any(|strategy| strategy.name == name)
        && !FREE_IN_THE_FIRST_RELEASE.contains(&name)
}

/// What a built-in strategy's option must be, if `value` breaks that rule.
fn broken_rule(option: &str, value: f64) -> Option<&'static str> {
    let whole = value.fract() == 0.0 && value <= 1e9;
    let (holds, rule) = match option {
        "mu" => (value >= 0.0, "at least 0"),
        "momentum" | "beta1" | "beta2" => ((0.0..1.0).contains(&value), "at least 0 and below 1"),
        "trim" => ((0.0..0.5).contains(&value), "at least 0 and below 0.5"),
        "faulty" => (whole && value >= 0.0, "a count, 0 or more"),
        "keep" => (whole && value >= 1.0, "a count, 1 or more"),
        _ => (value > 0.0, "above 0"),
    };
    (!holds).then_some(rule)
}

/// Sets `options` from `given`, which reads `key=value,...`.
fn set_options(name: &str, options: &mut [(String, f64)], given: &str) -> Result<(), String> {
    let mut seen = Vec::new();
    for setting in given.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
        let (key, value) = setting.split_once('=').unwrap_or((setting, ""));
        let (key, value) = (key.trim(), value.trim());
        let Some(index) = options.iter().position(|(option, _)| option == key) else {
            let valid: Vec<_> = options.iter().map(|(option, _)| option.as_str()).collect();
            let valid = if valid.is_empty() { "none".to_owned() } else { valid.join(", ") };
            return Err(format!("{name} has no option {key}; it takes {valid}"));
        };
        if seen.contains(&key) {
            return Err(format!("{name}: {key} is given twice"));
        }
        seen.push(key);
        let number = value.parse().ok().filter(|number: &f64| number.is_finite());
        let number =
            number.ok_or_else(|| format!("{name}: {key} needs a number, not \"{value}\""))?;
        options[index].1 = number + 0.0;
    }
    Ok(())
}

fn parse(spec: &str) -> Result<Strategy, String> {
    let (name, given) = spec.split_once(':').unwrap_or((spec, ""));
    let name = name.trim().to_owned();
    let own = custom::find(&name);
    if let Some(built_in) = BUILT_IN.iter().find(|it| it.name == name && own.is_none()) {
        let defaults = built_in.defaults.iter().map(|(key, value)| (key.to_string(), *value));
        let mut options: Vec<_> = defaults.collect();
        set_options(&name, &mut options, given)?;
        for (key, value) in &options {
            if let Some(rule) = broken_rule(key, *value) {
                return Err(format!("{name}: {key} must be {rule}, not {value}"));
            }
        }
        let kind = (built_in.kind)(&options.iter().map(|(_, value)| *value).collect::<Vec<_>>());
        return Ok(Strategy { name, options, kind });
    }
    let Some((mut options, step)) = own else {
        let mut names: Vec<_> = BUILT_IN.iter().map(|strategy| strategy.name.to_owned()).collect();
        names.extend(custom::names());
        return Err(format!("no strategy is called \"{name}\"; there are {}", names.join(", ")));
    };
    set_options(&name, &mut options, given)?;
    Ok(Strategy { name, options, kind: Kind::Custom(step) })
}

impl FromStr for Strategy {
    type Err = Error;

    fn from_str(spec: &str) -> Result<Self> {
        parse(spec).map_err(|reason| Error::Invalid(text::line(&reason)))
    }
}

impl Default for Strategy {
    fn default() -> Self {
        Self { name: "fedavg".into(), options: Vec::new(), kind: Kind::Mean }
    }
}

impl Strategy {
    /// The name, without options.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The value of the option `key`, whether it was given or is the default.
    #[doc(hidden)]
    pub fn option(&self, key: &str) -> Option<f64> {
        self.options.iter().find(|(option, _)| option == key).map(|(_, value)| *value)
    }

    /// What the strategy adds to its clients' config.
    #[doc(hidden)]
    pub fn client_config(&self) -> Option<(&'static str, f64)> {
        (self.name == "fedprox").then(|| ("proximal_mu", self.options[0].1))
    }

    /// Whether a round depends on those before it.
    #[doc(hidden)]
    pub fn has_state(&self) -> bool {
        matches!(self.kind, Kind::Optimiser(_) | Kind::Scaffold | Kind::Custom(_))
    }

    /// Whether the strategy's result depends on the model that the clients started from.
    #[doc(hidden)]
    pub fn steps_from_model(&self) -> bool {
        matches!(self.kind, Kind::Optimiser(_) | Kind::FedNova)
    }

    /// Whether the strategy sends clients an extra.
    #[doc(hidden)]
    pub fn sends_an_extra(&self) -> bool {
        matches!(self.kind, Kind::Scaffold)
    }

    /// Whether the strategy reads updates' extras and pooled metrics.
    #[doc(hidden)]
    pub fn reads_extras(&self) -> bool {
        matches!(self.kind, Kind::Scaffold | Kind::Custom(_))
    }

    /// Whether the strategy compares single updates, and so can't work from their sum.
    #[doc(hidden)]
    pub fn needs_each_update(&self) -> bool {
        matches!(
            self.kind,
            Kind::Median | Kind::TrimmedMean { .. } | Kind::Krum { .. } | Kind::Bulyan { .. }
        )
    }

    /// Whether the strategy sorts the updates' values of each element.
    #[doc(hidden)]
    pub fn ranks_elements(&self) -> bool {
        matches!(self.kind, Kind::Median | Kind::TrimmedMean { .. } | Kind::Bulyan { .. })
    }

    /// Whether the strategy is the built-in FedNova, which a site must apply to its own clients
    /// too.
    #[doc(hidden)]
    pub fn is_fednova(&self) -> bool {
        matches!(self.kind, Kind::FedNova)
    }

    #[doc(hidden)]
    pub fn is_optimiser(&self) -> bool {
        matches!(self.kind, Kind::Optimiser(_))
    }

    /// Whether one pass over all of the updates makes the result, and so can measure them too.
    pub(crate) fn takes_one_pass(&self) -> bool {
        !matches!(self.kind, Kind::Krum { .. } | Kind::Bulyan { .. } | Kind::Custom(_))
    }

    /// Fails if the strategy can't combine `count` updates.
    #[doc(hidden)]
    pub fn check_count(&self, count: usize) -> Result<()> {
        let least = match self.kind {
            Kind::Krum { faulty, keep } => keep.max(faulty + 3),
            Kind::Bulyan { faulty } => faulty.saturating_mul(4).saturating_add(3),
            _ => return Ok(()),
        };
        let need = match count {
            _ if count < least => format!("needs at least {least}"),
            _ if count > MAX_COMPARED => format!("takes at most {MAX_COMPARED}"),
            _ => return Ok(()),
        };
        Err(Error::Round(format!("{self} {need} updates, and the round has {count}")))
    }
}

/// Gives every option, so two strategies are the same when their texts are.
impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.options.iter().enumerate().try_for_each(|(index, (key, value))| {
            write!(f, "{}{key}={value}", if index == 0 { ':' } else { ',' })
        })
    }
}

impl fmt::Debug for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Strategy({self})")
    }
}
