//! The framing against prost's own encoding.

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use prost::Message;

use super::decode::FrameDecoder;
use super::encode::encode;
use crate::Result;
use crate::wire::Frame;
use crate::wire::frame::Head;

fn frame() -> impl Strategy<Value = Frame> {
    let len = prop_oneof![0..40_usize, 4080..4110_usize, 16370..16400_usize];
    let id = prop_oneof![0..3_u64, any::<u64>()];
    (id, len, any::<bool>()).prop_map(|(id, len, has_head)| Frame {
        id,
        size: if has_head { len as u64 } else { 0 },
        data: (0..len).map(|at| (at % 251) as u8).collect(),
        head: has_head.then(|| Head::Upload("a".into())),
    })
}

fn decode_all(bytes: &[u8], step: usize) -> Result<(Vec<Frame>, bool)> {
    let (mut decoder, mut frames) = (FrameDecoder::default(), Vec::new());
    for mut piece in bytes.chunks(step).map(Bytes::copy_from_slice) {
        while let Some(frame) = decoder.decode(&mut piece)? {
            frames.push(frame);
        }
    }
    Ok((frames, decoder.is_between_messages()))
}

/// Each head, and each byte of data with its frame's id.
fn meaning(frames: Vec<Frame>) -> Vec<(u64, u64, Option<Head>, Option<u8>)> {
    let items = frames.into_iter().flat_map(|Frame { id, size, data, head }| {
        let head = head.map(|head| (id, size, Some(head), None));
        head.into_iter().chain(data.into_iter().map(move |byte| (id, 0, None, Some(byte))))
    });
    items.collect()
}

proptest! {
    #![proptest_config(Config {
        cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn frames_are_prosts_bytes_and_mean_the_same_however_they_are_cut(
        frames in prop::collection::vec(frame(), 1..5),
        step in prop_oneof![1..30_usize, 30..40_000_usize],
    ) {
        let by_prost = frames.iter().flat_map(|frame| {
            let len = (frame.encoded_len() as u32).to_be_bytes();
            [0].into_iter().chain(len).chain(frame.encode_to_vec())
        });
        let bytes: Vec<_> = frames.iter().cloned().flat_map(encode).flatten().collect();
        prop_assert_eq!(&bytes, &by_prost.collect::<Vec<_>>());
        let (decoded, is_whole) = decode_all(&bytes, step).unwrap();
        prop_assert!(is_whole && meaning(decoded) == meaning(frames));
        prop_assert!(!decode_all(&bytes[..bytes.len() - 1], step).unwrap().1);
    }

    #[test]
    fn damaged_bytes_give_no_more_data_than_came(frame in frame(), at in 0..30_usize, byte: u8) {
        let mut bytes: Vec<_> = encode(frame).flatten().collect();
        let at = at % bytes.len();
        bytes[at] = byte;
        let frames = decode_all(&bytes, 7).unwrap_or_default().0;
        prop_assert!(frames.iter().map(|frame| frame.data.len()).sum::<usize>() < bytes.len());
    }
}

#[test]
fn a_message_that_is_too_long_or_compressed_is_refused_by_its_prefix() {
    let refusal = |prefix: [u8; 5]| decode_all(&prefix, 5).unwrap_err().to_string();
    assert!(refusal([0, 0, 16, 0, 1]).ends_with("more than 1 MiB"));
    assert!(refusal([1, 0, 0, 0, 1]).ends_with("is compressed"));
}
