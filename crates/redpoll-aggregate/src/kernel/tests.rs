//! Every back end and thread count must give the bits of the scalar one.

use std::num::NonZero;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use redpoll_tensor::{DType, Model, Spec, Spool, Tensor, float8};

use super::scalar::Scalar;
use super::{Backend, Ends, Network, TILE, TileRow, fastest, vector};
use crate::{Combiner, Label, Options, Update};

const STRATEGIES: &[&str] = &[
    "fedavg",
    "fedavgm",
    "diloco",
    "fedadam",
    "fedyogi",
    "fedadagrad",
    "median",
    "trimmed-mean",
    "krum:faulty=1,keep=2",
    "bulyan:faulty=1",
];

fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn vector_backends() -> Vec<&'static dyn Backend> {
    let mut backends = vec![&vector::Portable, fastest()];
    #[cfg(target_arch = "x86_64")]
    backends.extend(super::avx2::Avx2::without_avx512().map(|avx2| avx2 as &dyn Backend));
    backends
}

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb) >> 1 ^ mixed << 63
    }

    /// Any integers; floats of both signs below 2, with zeros, subnormals and ties among them.
    fn bytes(&mut self, dtype: DType, len: usize) -> Vec<u8> {
        let bits = 8 * dtype.size() as u32;
        let element = |_| {
            let (raw, kind) = (self.next(), self.next() % 8);
            let sign = raw & 1 << (bits - 1);
            let raw = match kind {
                _ if dtype == DType::Bool => raw % 2,
                0 => sign,
                1 => sign | (raw % 8),
                _ if !dtype.is_float() => raw,
                2 => raw & !(1 << (bits - 2)),
                _ => raw & !(1 << (bits - 2)) | 0b111 << (bits - 5),
            };
            raw.to_le_bytes()[..dtype.size()].to_vec()
        };
        (0..len).flat_map(element).collect()
    }

    fn model(&mut self, tensors: &[(DType, usize)], mut spool: Option<&mut Spool>) -> Model {
        let tensors = tensors.iter().enumerate().map(|(index, &(dtype, len))| {
            let mut bytes = self.bytes(dtype, len);
            if dtype.is_float() && len % 3 == 1 {
                Scalar.round(dtype, &[f64::NEG_INFINITY], &mut bytes[len / 2 * dtype.size()..]);
            }
            // Some 8-bit floats have NaN in the place of an infinity, or of −0.
            if dtype.is_float8() {
                let nans = bytes.iter_mut().filter(|bits| float8::value(dtype, **bits).is_nan());
                nans.for_each(|bits| *bits = 0);
            }
            let data = match &mut spool {
                Some(spool) => spool.append(|writer| writer.write_all(&bytes)).unwrap(),
                None => bytes.into(),
            };
            (index.to_string(), Tensor::from_data(Spec::new(dtype, &[len]).unwrap(), data).unwrap())
        });
        Model::new(tensors).unwrap()
    }
}

proptest! {
    #![proptest_config(config(96))]

    #[test]
    fn every_path_gives_the_scalar_bits(
        strategy in prop_oneof![Just("fedavg"), proptest::sample::select(STRATEGIES)],
        tensors in prop::collection::vec(
            (proptest::sample::select(DType::ALL), prop_oneof![8 => 0..700_usize, 1 => 16_000..18_000_usize]),
            1..5,
        ),
        samples in prop::collection::vec(prop_oneof![20 => 1..1000_u64, 1 => 1..1_u64 << 53], 1..20),
        seed: u64,
    ) {
        let rounds = |backend, threads, on_disk: bool| {
            let mut random = Random(seed);
            let mut spool = Spool::default();
            let mut options = Options::from(strategy.parse::<crate::Strategy>().unwrap());
            options.model = Some(random.model(&tensors, None));
            options.threads = NonZero::new(threads);
            let least = if strategy.contains("faulty") { 7 } else { 1 };
            let mut combiner = Combiner::new(options).unwrap();
            combiner.backend = backend;
            [(); 2].map(|()| {
                let updates: Vec<_> = samples.iter().cycle().take(samples.len().max(least))
                    .map(|n| Update::new(random.model(&tensors, on_disk.then_some(&mut spool)), *n))
                    .collect();
                let result = combiner.combine(updates.iter().map(|u| (Label::Index(0), u))).unwrap();
                (result, combiner.state())
            })
        };
        let expected = rounds(&Scalar, 1, false);
        for backend in vector_backends() {
            for (threads, on_disk) in [(1, false), (2, true), (5, false)] {
                prop_assert!(rounds(backend, threads, on_disk) == expected);
            }
        }
    }
}

#[test]
fn a_mean_of_any_rows_and_weights_has_the_scalar_bits() {
    let mut random = Random(3);
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        // Just below and above the weights whose products are exact.
        for (count, bits) in
            (1..=21).flat_map(|count| [8, 29, 31, 42, 45].map(|bits| (count, bits)))
        {
            let rows: Vec<_> = (0..count).map(|_| random.bytes(dtype, 77)).collect();
            let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
            let weights: Vec<_> =
                (0..count).map(|_| (random.next() % (1 << bits)) as f64).collect();
            let results = |backend: &dyn Backend| {
                let (mut sums, mut out) = ([f64::NAN; 77], vec![0; 77 * dtype.size()]);
                backend.add_rows(
                    dtype,
                    &rows,
                    &weights,
                    &mut sums,
                    Ends { starts: true, mean: None },
                );
                let halfway = sums.map(f64::to_bits);
                let mean = Some((2.0 * weights.iter().sum::<f64>() + 1.0, &mut out[..]));
                backend.add_rows(dtype, &rows, &weights, &mut sums, Ends { starts: false, mean });
                (halfway, out)
            };
            let expected = results(&Scalar);
            for backend in vector_backends() {
                assert!(results(backend) == expected, "{count} rows of {dtype}, {bits} bits");
            }
        }
    }
}

#[test]
fn halves_are_widened_and_rounded_once() {
    for dtype in [DType::F16, DType::BF16] {
        let every: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        let mut values = vec![0.0; 1 << 16];
        Scalar.widen(dtype, &every, &mut values);
        // Each midpoint of two neighbours, and the doubles next to it.
        let midpoints =
            values.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).filter(|x| !x.is_nan());
        let mut hard: Vec<_> = midpoints.flat_map(|x| [x.next_down(), x, x.next_up()]).collect();
        hard.extend([65519.99, 65520.0, 3.39e38, 3.4e38, 1e300, -1e300, 1e-300, -1e-300]);
        let mut expected = vec![0; 2 * hard.len()];
        Scalar.round(dtype, &hard, &mut expected);

        for backend in vector_backends() {
            let mut widened = vec![0.0; 1 << 16];
            backend.widen(dtype, &every, &mut widened);
            let same =
                |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
            assert!(widened.iter().zip(&values).all(same));
            let mut rounded = vec![0; 2 * hard.len()];
            backend.round(dtype, &hard, &mut rounded);
            assert!(rounded == expected, "{dtype}");
        }
    }
}

#[test]
fn a_bad_value_is_seen_at_any_index() {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        for bad in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            for (index, backend) in
                (0..70).flat_map(|index| vector_backends().into_iter().map(move |b| (index, b)))
            {
                let (mut values, mut bytes) = ([65504.0; 70], vec![0; 70 * dtype.size()]);
                backend.round(dtype, &values, &mut bytes);
                assert!(backend.all_finite(dtype, &bytes));
                values[index] = bad;
                backend.round(dtype, &values, &mut bytes);
                assert!(!backend.all_finite(dtype, &bytes));
            }
        }
    }
}

#[test]
fn networks_of_every_size_sort() {
    let mut random = Random(7);
    for rows in (1..70).chain([320, 1000, 4097]) {
        let row = |_| TileRow(random.bytes(DType::F32, TILE / 4).try_into().unwrap());
        let tile: Vec<_> = (0..rows).map(row).collect();
        let mut expected = tile.clone();
        Scalar.sort(DType::F32, &Network::new(1, 0..1), &mut expected);
        for wanted in [0..rows, (rows - 1) / 2..rows / 2 + 1, rows / 5..rows - rows / 5] {
            let mut sorted = tile.clone();
            fastest().sort(DType::F32, &Network::new(rows, wanted.clone()), &mut sorted);
            assert!(wanted.into_iter().all(|row| sorted[row].0 == expected[row].0), "{rows} rows");
        }
    }
}
