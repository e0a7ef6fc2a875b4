//! `resume/feedback-N`: what `compress_down` has lost up to round N, and adds to its next step.

use std::path::Path;

use redpoll_aggregate::compression::{Feedback, feedback_from_value, feedback_to_value};
use redpoll_sys::Result;
use redpoll_tensor::codec::sealed::Format;

const FORMAT: Format = Format { name: "coordinator's feedback", version: 1 };

pub(super) const PREFIX: &str = "feedback-";

pub(super) fn save(feedback: &Feedback, path: &Path) -> Result<()> {
    FORMAT.save(feedback_to_value(feedback), path)
}

pub(super) fn open(path: &Path) -> Result<Feedback> {
    feedback_from_value(FORMAT.open(path)?.copied()?).map_err(|error| error.in_file(path))
}
