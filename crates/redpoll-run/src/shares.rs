//! Turns the shares that users give, such as a quorum of 0.8, into counts of clients.

/// Decimal shares are not exact in binary: 0.07 × 100 is a little over 7.
const SLACK: f64 = 1e-8;

/// The count nearest to `share` of `whole`; at least one, unless the share is 0.
pub(crate) fn share_of(share: f64, whole: usize) -> usize {
    ((share * whole as f64 + SLACK).round() as usize).max(usize::from(share > 0.0))
}

/// The least count that is `quorum` of `picked`.
pub(crate) fn quorum_of(quorum: f64, picked: usize) -> usize {
    ((quorum * picked as f64 - SLACK).ceil() as usize).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_mean_what_their_decimals_say() {
        for percent in 1..=100 {
            let share = f64::from(percent) / 100.0;
            assert_eq!(
                (share_of(share, 100), quorum_of(share, 100)),
                (percent as usize, percent as usize)
            );
        }
        assert_eq!([share_of(0.001, 10), share_of(0.0, 10), share_of(0.25, 10)], [1, 0, 3]);
        assert_eq!([quorum_of(0.5, 3), quorum_of(2.0 / 3.0, 3), quorum_of(0.0, 3)], [2, 2, 1]);
    }
}
