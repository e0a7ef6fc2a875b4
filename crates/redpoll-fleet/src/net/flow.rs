//! How many bytes a connection may have on their way, which is what a receiver may have to hold.

use std::time::Duration;

/// As large as it can be, so that a stream that is not read holds up no other.
pub(crate) const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// The longest HTTP/2 frame that either end takes. Each connection keeps a buffer of about that size.
/// With its header of 9 bytes it fills three TLS records, which the system sends as one packet of
/// under 64 KiB; a fourth record would need a second.
pub(crate) const MAX_FRAME: u32 = (48 << 10) - 9;

/// The window of each stream on a connection with a short round trip.
pub(crate) const LEAST_WINDOW: u32 = 1 << 20;

/// The window of each stream, on a line with this `round_trip`.
///
/// A manager holds a whole window for each worker that is slower than its user, so the window is no
/// larger than the line needs. A sender uses between half and all of it.
pub(crate) fn stream_window(round_trip: Duration) -> u32 {
    const BYTES_PER_SECOND: f64 = 250e6;
    const MOST: u32 = 16 << 20;
    ((round_trip.as_secs_f64() * BYTES_PER_SECOND) as u32).clamp(LEAST_WINDOW, MOST)
}
