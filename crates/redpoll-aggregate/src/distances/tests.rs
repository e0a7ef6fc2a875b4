//! Distances from the pass that combines must have the bits of a plain second pass.

use std::num::NonZero;

use redpoll_tensor::{DType, Element, Model, Spec, Tensor, with_element};

use super::{BUDGET, DistanceTable};
use crate::{Aggregator, Baseline, Options, Update, kernel, survey};

/// The definition of one segment's squared distance, without any kernel.
fn plain_square(dtype: DType, ours: &[u8], theirs: &[u8]) -> f64 {
    let values = |bytes: &[u8]| -> Vec<f64> {
        with_element!(dtype, T => bytes.chunks(dtype.size()).map(|x| T::read(x).widen()).collect())
    };
    let pairs = || values(ours).into_iter().zip(values(theirs)).enumerate();
    if dtype == DType::F32 {
        let mut sums = [0.0_f32; 16];
        pairs().for_each(|(at, (a, b))| {
            sums[at % 16] += (a as f32 - b as f32) * (a as f32 - b as f32)
        });
        let sum: f32 = sums.iter().sum();
        if sum.is_finite() {
            return sum.into();
        }
    }
    let (mut sums, finite) = ([0.0; 4], |x: f64| if x.is_infinite() { 0.0 } else { x });
    pairs()
        .for_each(|(at, (a, b))| sums[at % 4] += (finite(a) - finite(b)) * (finite(a) - finite(b)));
    (sums[0] + sums[1]) + (sums[2] + sums[3])
}

fn plain_distance(centre: &Model, update: &Model) -> f64 {
    let any_float = centre.layout().iter().any(|(_, spec)| spec.dtype().is_float());
    let mut total = 0.0_f64;
    for ((_, ours), (_, theirs)) in centre.iter().zip(update.iter()) {
        let dtype = ours.spec().dtype();
        if dtype.is_float() || !any_float {
            let [ours, theirs] = [ours, theirs].map(|tensor| tensor.data().to_vec().unwrap());
            let segments = ours.chunks(64 << 10).zip(theirs.chunks(64 << 10));
            total += segments.fold(0.0, |sum, (a, b)| sum + plain_square(dtype, a, b));
        }
    }
    total.sqrt()
}

/// Values up to `scale`. Float tensors whose length ends in 7 have an infinity, if they can.
fn model(tensors: &[(DType, usize)], seed: usize, scale: f64) -> Model {
    let mut state = seed as u64;
    let tensors = tensors.iter().enumerate().map(|(index, &(dtype, len))| {
        let mut next = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695);
            let unit = (state >> 11) as f64 / (1_u64 << 53) as f64;
            if dtype.is_float() { (2.0 * unit - 1.0) * scale } else { unit * unit * 100.0 }
        };
        let mut values: Vec<_> = (0..len).map(|_| next()).collect();
        let has_infinities = dtype.is_float() && (!dtype.is_float8() || dtype == DType::F8E5M2);
        if has_infinities && len % 10 == 7 {
            values[len / 2] = f64::NEG_INFINITY;
        }
        let mut bytes = vec![0; len * dtype.size()];
        kernel::fastest().round(dtype, &values, &mut bytes);
        let spec = Spec::new(dtype, &[len]).unwrap();
        (index.to_string(), Tensor::from_data(spec, bytes.into()).unwrap())
    });
    Model::new(tensors).unwrap()
}

fn check(strategy: &str, tensors: &[(DType, usize)], peers: usize, scale: f64) {
    let update = |peer| Update::new(model(tensors, peer, scale), 1 + peer as u64);
    let updates: Vec<_> =
        (0..peers).map(|peer| update(peer).with_metric("steps", 2.0 + peer as f64)).collect();
    let aggregator = |threads, memory| {
        let mut options = Options::from(strategy.parse::<crate::Strategy>().unwrap());
        options.model = Some(model(tensors, peers, scale));
        (options.threads, options.memory) = (NonZero::new(threads), memory);
        let mut aggregator = Aggregator::new(options).unwrap();
        for (peer, update) in updates.iter().enumerate() {
            aggregator.contribute(&format!("{peer:04}"), update).unwrap();
        }
        aggregator
    };
    let mut unmeasured = aggregator(1, usize::MAX);
    let expected = unmeasured.aggregate().unwrap();
    let distance = |update: &Update| plain_distance(&expected.model, &update.model).to_bits();
    let plain: Vec<_> = updates.iter().map(distance).collect();

    let data: Vec<_> = updates.iter().map(|update| update.model.data()).collect();
    let second_pass = survey::distances(&expected.model, &data).unwrap();
    assert!(second_pass.iter().map(|x| x.to_bits()).eq(plain.clone()), "{tensors:?}");

    let half = expected.model.layout().bytes() * peers / 2;
    for (threads, memory) in [(1, 0), (2, usize::MAX), (3, half), (200, 0)] {
        let mut aggregator = aggregator(threads, memory);
        let baseline = Baseline::new(aggregator.model().unwrap().clone()).unwrap();
        let kept = aggregator.peers.values().map(|peer| peer.to_update(baseline.model()));
        let kept: Vec<_> = kept.collect();
        let (result, distances) =
            aggregator.combiner().step_from(&baseline, &kept, (1, peers)).unwrap();
        let case = format!("{strategy}, {threads} threads, {tensors:?}");
        assert!(distances.iter().map(|x| x.to_bits()).eq(plain.clone()), "{case}");
        assert!(*result.model() == expected.model, "{case}");
        assert!(aggregator.combiner().state() == unmeasured.combiner().state(), "{case}");
    }
}

#[test]
fn every_dtype_and_length() {
    for &dtype in DType::ALL {
        let segment = (64 << 10) / dtype.size();
        let lengths = [0, 1, 7, 45, segment, segment + 1, 3 * segment / 10 * 10 + 17];
        for strategy in ["fedavg", "fedadam", "fednova", "median"] {
            check(strategy, &lengths.map(|len| (dtype, len)), 5, 1.0);
        }
    }
}

#[test]
fn every_strategy_on_mixed_dtypes() {
    let tensors = [(DType::F32, 70_003), (DType::I64, 9), (DType::BF16, 40_007), (DType::F64, 33)];
    let strategies = "fedavg fedavgm fedyogi fedadagrad trimmed-mean krum bulyan bulyan:faulty=1";
    for strategy in strategies.split(' ') {
        check(strategy, &tensors, 11, 1.0);
    }
    check("fedavg", &tensors, 1, 1.0);
}

#[test]
fn squares_that_overflow_or_underflow() {
    for (dtype, scale) in [(DType::F32, 1e30), (DType::F32, 1e-21), (DType::F64, 1e150)] {
        check("fedavg", &[(dtype, 20_001), (dtype, 27)], 6, scale);
    }
}

#[test]
fn a_distance_whose_square_overflows_f64_is_finite() {
    let (tensors, scale) = ([(DType::F64, 20_001), (DType::F64, 27)], 2.0_f64.powi(900));
    let expected = scale * plain_distance(&model(&tensors, 0, 1.0), &model(&tensors, 1, 1.0));
    let [centre, update] = [0, 1].map(|seed| model(&tensors, seed, scale));
    let found = survey::distances(&centre, &[update.data()]).unwrap()[0];
    assert!((found / expected - 1.0).abs() < 1e-12, "{found} is not {expected}");
}

#[test]
fn more_peers_than_stay_in_the_buffers() {
    for strategy in ["fedavg", "fedadam", "median"] {
        check(strategy, &[(DType::F32, 17_001), (DType::F16, 33_001)], 139, 1.0);
    }
}

#[test]
fn the_table_keeps_to_its_budget() {
    let model = model(&[(DType::F32, 1), (DType::F32, 1)], 0, 1.0);
    assert!(DistanceTable::new(&model, 1000).is_some());
    assert!(DistanceTable::new(&model, BUDGET / 16 + 1).is_none());
}
