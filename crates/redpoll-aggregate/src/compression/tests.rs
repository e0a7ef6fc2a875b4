//! The kernels against the scalar reference, and the decoders against any bytes.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use redpoll_tensor::codec::{Encoded, decode};
use redpoll_tensor::{DType, Data, Model, Spec, Tensor, Value};

use super::scheme::Scheme;
use super::{CodedDifference, Compression, Feedback, encode, kernels, scalar};
use crate::elements;

fn schemes() -> impl Strategy<Value = Scheme> {
    let keep = prop_oneof![Just(0.01), Just(1e-9), Just(1.0), 0.0001..0.6];
    prop_oneof![Just(Scheme::Int8), Just(Scheme::Int4), keep.prop_map(|keep| Scheme::TopK { keep })]
}

/// Values with many ties and halves, subnormal ones, ordinary ones, or any bits.
fn differences() -> impl Strategy<Value = Vec<f32>> {
    let len = || 1..9000_usize;
    prop_oneof![
        vec((-254..=254_i16).prop_map(|n| f32::from(n) / 2.0), len()),
        vec((-14..=14_i16).prop_map(|n| f32::from(n) / 2.0), len()),
        vec(
            (0..300_u32, any::<bool>())
                .prop_map(|(n, sign)| f32::from_bits(n | u32::from(sign) << 31)),
            len()
        ),
        vec(-1.0..1.0_f32, len()),
        vec(prop_oneof![200 => Just(0.0), 1 => -1e30..1e30_f32], len()),
        vec(any::<u32>().prop_map(f32::from_bits), 1..200),
    ]
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn tensor(dtype: DType, values: &[f64]) -> Tensor {
    let mut bytes = vec![0; values.len() * dtype.size()];
    elements::round(dtype, values, &mut bytes);
    Tensor::from_data(Spec::new(dtype, &[values.len()]).unwrap(), bytes.into()).unwrap()
}

/// A model of one long tensor, whose last block is short, and one that is too small to be coded.
fn wave(dtype: DType, phase: f64) -> Model {
    let values: Vec<_> = (0..5001).map(|n| (f64::from(n) + phase).sin()).collect();
    Model::new([("w", tensor(dtype, &values)), ("b", tensor(dtype, &values[..10]))]).unwrap()
}

fn coded(scheme: Scheme, base: &Model, new: &Model) -> CodedDifference {
    let is_buffer = vec![false; new.data().len()];
    encode(Compression(scheme), base, new.data(), &is_buffer, &Feedback::new()).unwrap().0
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_kernels_give_the_bits_of_the_reference(scheme in schemes(), values in differences()) {
        let (mut lost, mut coded) = (values.clone(), vec![0; scheme.coded_len(values.len())]);
        let expected = scalar::code(scheme, &values);
        prop_assert_eq!(kernels::encode(scheme, &mut lost, &mut coded), expected.is_some());
        if let Some((bytes, sent)) = expected {
            prop_assert_eq!(&coded, &bytes);
            let mut decoded = vec![f32::NAN; values.len()];
            kernels::decode(scheme, &coded, &mut decoded);
            prop_assert_eq!(bits(&decoded), bits(&sent));
            let rest: Vec<_> = values.iter().zip(&sent).map(|(value, sent)| value - sent).collect();
            prop_assert_eq!(bits(&lost), bits(&rest));
        }
    }

    #[test]
    fn any_range_of_a_decoded_tensor_is_part_of_the_whole(
        scheme in schemes(),
        dtype in prop::sample::select(&[DType::F16, DType::BF16, DType::F32, DType::F64][..]),
        ends in any::<[prop::sample::Index; 2]>(),
    ) {
        let base = wave(dtype, 0.0);
        let decoded = coded(scheme, &base, &wave(dtype, 0.1)).applied_to(&base).unwrap();
        let whole = decoded.data()[0].to_vec().unwrap();
        let mut ends = ends.map(|end| end.index(whole.len() + 1));
        ends.sort_unstable();
        let part = decoded.data()[0].slice(ends[0], ends[1] - ends[0]).unwrap();
        prop_assert_eq!(&part.to_vec().unwrap(), &whole[ends[0]..ends[1]]);
    }

    #[test]
    fn damaged_bytes_are_refused_or_give_a_finite_model(
        scheme in schemes(),
        changes in vec((any::<prop::sample::Index>(), any::<u8>(), any::<bool>()), 1..12),
    ) {
        let (base, mut bytes) = (wave(DType::F32, 0.0), Vec::new());
        let value = coded(scheme, &base, &wave(DType::F32, 0.1)).to_value();
        Encoded::new(&value).unwrap().append_to(&mut bytes).unwrap();
        // The last 40 bytes are those of the exact tensor, whose values the run checks as any others.
        for (at, byte, is_near_the_start) in changes {
            let at = at.index(if is_near_the_start { 48 } else { bytes.len() - 40 });
            bytes[at] = byte;
        }
        let read = decode(&bytes.into()).and_then(|it| CodedDifference::from_value(Compression(scheme), it));
        if let Ok(model) = read.and_then(|it| it.applied_to(&base)) {
            let decoded = model.data()[0].to_vec().unwrap();
            prop_assert_eq!(decoded.len(), base.data()[0].len());
            prop_assert!(model.data()[0].in_memory().is_some() || elements::all_finite(DType::F32, &decoded));
        }
    }

    #[test]
    fn the_kernel_decodes_any_bytes(scheme in schemes(), bytes in vec(any::<u8>(), 0..600), len in 0..5000_usize) {
        let mut decoded = vec![0.0; len + 1];
        kernels::decode(scheme, &bytes, &mut decoded[..len]);
        prop_assert_eq!(decoded[len], 0.0);
    }
}

#[test]
fn each_kind_of_damage_is_named() {
    let (scheme, base) = (Scheme::TopK { keep: 0.001 }, wave(DType::F32, 0.0));
    let Value::List(good) = coded(scheme, &base, &wave(DType::F32, 0.1)).to_value() else {
        panic!()
    };
    let Value::Bytes(blocks) = &good[0] else { panic!() };
    let with = |at: usize, bytes: &[u8]| {
        let mut changed = blocks.to_vec().unwrap();
        changed[at..][..bytes.len()].copy_from_slice(bytes);
        vec![Data::from(changed).into(), good[1].clone()]
    };
    let cases = [
        (with(0, &f32::NAN.to_le_bytes()), "tensor w has a compressed block whose scale is NaN"),
        (with(0, &(-1_f32).to_le_bytes()), "whose scale is -1.0"),
        (with(4, &[7, 0, 7, 0]), "out of order"),
        (with(20, &905_u16.to_le_bytes()), "past its end"),
        (
            vec![Data::from(vec![0; 5]).into(), good[1].clone()],
            "takes 5 bytes when compressed, expected 23",
        ),
        (vec![good[0].clone(), good[0].clone()], "tensor b is compressed, but must travel exactly"),
        (vec![good[1].clone(), good[1].clone()], "tensor w has shape [10], expected [5001]"),
        (vec![good[0].clone(), Value::Int(0)], "tensor b has shape [5001], expected [10]"),
        (vec![Value::Int(0), good[1].clone()], "tensor w is tied to no earlier tensor"),
        (vec![good[0].clone()], "it has 1 compressed tensors, expected 2"),
        (vec![Value::None], "None is no compressed tensor"),
    ];
    for (entries, expected) in cases {
        let read = CodedDifference::from_value(Compression(scheme), Value::List(entries));
        let error = read.and_then(|it| it.applied_to(&base)).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn rounding_a_level_up_makes_no_infinity() {
    let (mut old, mut new) = (vec![0.0; 1024], vec![0.0; 1024]);
    (new[0], old[1], new[1]) = (7000.0, 64992.0, 65504.0);
    let [base, new] = [old, new].map(|it| Model::new([("w", tensor(DType::F16, &it))]).unwrap());
    let decoded = coded(Scheme::Int4, &base, &new).applied_to(&base).unwrap();
    assert_eq!(decoded.get("w").unwrap().to_f64().unwrap()[..2], [7000.0, 65504.0]);
}
