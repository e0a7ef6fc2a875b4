//! The two calls that carry frames, `Lease` and `Attend`, in gRPC's framing.
//!
//! tonic serves every other call. For these it would copy each byte into a buffer on both ends, and
//! keep buffers of a whole message for as long as a stream lasts. Here a body's bytes pass through
//! uncopied, and are handed on piece by piece as they arrive.

mod call;
mod decode;
mod encode;
#[cfg(test)]
mod tests;

pub(crate) use call::{ATTEND, LEASE, frames_of_request, frames_of_response, request, response};
