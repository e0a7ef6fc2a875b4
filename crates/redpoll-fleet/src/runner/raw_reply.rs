//! A worker's reply as it has arrived, and the limits within which it is decoded.

use redpoll_runner::Result;
use redpoll_tensor::Data;
use redpoll_tensor::codec::{decode, head_len};
use redpoll_worker::{Fault, Outcome};

/// What a reply may take beyond the model, for its metrics.
pub(super) const ALLOWANCE: usize = 1 << 20;

pub(super) enum RawReply {
    /// An encoded value, whose structure may take so many bytes.
    Body(Data, usize),
    Failed(Outcome),
}

impl RawReply {
    /// Small items take far more memory than bytes, so the structure has a limit of its own.
    pub(super) fn into_outcome(self) -> Result<Outcome> {
        let (data, structure) = match self {
            Self::Body(data, structure) => (data, structure),
            Self::Failed(outcome) => return Ok(outcome),
        };
        let read = || match head_len(data.view(0..data.len().min(64), &mut Vec::new())?)? {
            len if len > structure => Err(redpoll_sys::Error::Invalid(format!(
                "its metrics take more than {ALLOWANCE} bytes"
            ))),
            _ => decode(&data),
        };
        match read() {
            Err(redpoll_sys::Error::Invalid(why)) => {
                Ok(Outcome::Raised(Fault::new("Error", &format!("its reply is refused: {why}"))))
            }
            value => Ok(Outcome::Returned(value?)),
        }
    }
}
