//! Names for hardware, with DLPack's codes.

use std::fmt;
use std::str::FromStr;

use redpoll_sys::{Error, Result, text};

const KINDS: [(&str, i32); 10] = [
    ("cpu", 1),
    ("cuda", 2),
    ("opencl", 4),
    ("vulkan", 7),
    ("metal", 8),
    ("vpi", 9),
    ("rocm", 10),
    ("ext_dev", 12),
    ("webgpu", 15),
    ("hexagon", 16),
];
const OTHER_NAMES: [(&str, &str); 4] =
    [("gpu", "cuda"), ("cl", "opencl"), ("mtl", "metal"), ("mps", "metal")];

/// One piece of hardware. Parse it from a text such as `cpu` or `cuda:1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device {
    code: i32,
    index: u16,
    kind: &'static str,
}

impl Device {
    /// The processor.
    pub const CPU: Self = Self { code: 1, index: 0, kind: "cpu" };

    /// The main name of its kind: `cuda`, also for a device that was parsed from `gpu`.
    pub fn kind(self) -> &'static str {
        self.kind
    }

    /// DLPack's code for its kind.
    pub fn code(self) -> i32 {
        self.code
    }

    /// Its index among the devices of its kind.
    pub fn index(self) -> u16 {
        self.index
    }

    /// What PyTorch calls it.
    #[doc(hidden)]
    pub fn in_torch(self) -> String {
        match self.kind {
            "cpu" => "cpu".into(),
            "metal" => "mps".into(),
            "rocm" => format!("cuda:{}", self.index),
            _ => self.to_string(),
        }
    }

    /// Fails unless this device is among the `devices` of `owner`.
    #[doc(hidden)]
    pub fn check_among(self, devices: &[String], owner: &str) -> Result<()> {
        if devices.contains(&self.to_string()) {
            return Ok(());
        }
        let devices = text::first_of(devices, 32);
        Err(Error::Invalid(format!("{owner} has no {self}; it has {devices}")))
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let refuse = |why: &str| Error::Invalid(format!("{given:?} is no device: {why}"));
        let (name, index) = given.split_once(':').unwrap_or((given, "0"));
        let name = OTHER_NAMES.iter().find(|(other, _)| *other == name).map_or(name, |pair| pair.1);
        let (kind, code) = KINDS.into_iter().find(|(kind, _)| *kind == name).ok_or_else(|| {
            refuse(&format!("the kinds are {}", KINDS.map(|(kind, _)| kind).join(", ")))
        })?;
        let index = index.parse().map_err(|_| refuse("its index must be from 0 to 65535"))?;
        Ok(Self { code, index, kind })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.kind, self.index)
    }
}
