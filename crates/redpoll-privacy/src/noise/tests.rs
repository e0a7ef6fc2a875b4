//! The sampler's distribution, the clip's exact bound, and the lots.

use redpoll_aggregate::Update;
use redpoll_tensor::{Model, Tensor};

use super::sampler::{DiscreteGaussian, WIDTH};
use super::{ClientMechanism, DpSgd, PrivacyKey, PrivateTraining};
use crate::bytes::ByteArray;
use crate::keystream::RandomWords;
use crate::terms::NoiseTerms;

const DRAWS: usize = 8_000_000;

fn draws<const TABLE: u32, const UNIFORM: u32>() -> Vec<i64> {
    let (sampler, mut random) =
        (DiscreteGaussian::<TABLE, UNIFORM>::new(), RandomWords::new(&ByteArray([7; 16])));
    (0..DRAWS).map(|_| sampler.sample(&mut random)).collect()
}

/// Fails unless χ² of the `bin`s of `values` is within five deviations of what these `chances` give.
fn assert_fits(values: &[i64], bin: impl Fn(i64) -> usize, chances: &[f64]) {
    let mut counts = vec![0.0; chances.len()];
    values.iter().for_each(|value| counts[bin(*value)] += 1.0);
    let expected = chances.iter().map(|chance| chance * values.len() as f64);
    let squares: f64 =
        counts.iter().zip(expected).map(|(count, mean)| (count - mean).powi(2) / mean).sum();
    let freedom = chances.len() as f64 - 1.0;
    assert!((squares - freedom).abs() < 5.0 * (2.0 * freedom).sqrt(), "{squares} for {freedom}");
}

fn assert_count(found: usize, expected: f64) {
    assert!((found as f64 - expected).abs() < 5.0 * expected.sqrt(), "{found}, not {expected}");
}

fn upper_tail(x: f64) -> f64 {
    0.5 * libm::erfc(x / 2_f64.sqrt())
}

#[test]
fn each_integer_has_its_chance_at_a_small_width() {
    // At width 64, the table's steps and a doubled zero would each be far outside chance.
    let values = draws::<4, 2>();
    let weight = |x: i64| libm::exp(-(x * x) as f64 / (2.0 * 64.0 * 64.0));
    let total: f64 = (-1000..=1000).map(weight).sum();
    let mut chances = vec![0.0; 481];
    let bin = |x: i64| (x.clamp(-240, 240) + 240) as usize;
    (-1000..=1000).for_each(|x| chances[bin(x)] += weight(x) / total);
    assert_fits(&values, bin, &chances);
    assert_count(values.iter().filter(|x| **x == 0).count(), DRAWS as f64 / total);
}

#[test]
fn the_noise_is_gaussian_in_its_bulk_its_tails_and_its_low_bits() {
    let values = draws::<6, 18>();
    let edge = |bin: usize| match bin {
        0 => f64::NEG_INFINITY,
        512 => f64::INFINITY,
        _ => (bin as f64 - 256.0) / 64.0,
    };
    let chances: Vec<_> =
        (0..512).map(|bin| upper_tail(edge(bin)) - upper_tail(edge(bin + 1))).collect();
    assert_fits(&values, |x| ((x >> 18).clamp(-256, 255) + 256) as usize, &chances);
    for widths in [3.0, 4.0, 4.5] {
        let beyond = values.iter().filter(|x| x.abs() as f64 > widths * WIDTH).count();
        assert_count(beyond, 2.0 * upper_tail(widths) * DRAWS as f64);
    }
    for shift in [0, 9] {
        assert_fits(&values, |x| (x >> shift & 511) as usize, &[1.0 / 512.0; 512]);
    }
    // Within a step of the table, the lower half of the magnitudes is the likelier.
    let lower = values.iter().filter(|x| x.abs() >> 17 & 1 == 0).count() as f64 / DRAWS as f64;
    assert!((lower - 0.5 - 1.0 / (256.0 * std::f64::consts::TAU.sqrt())).abs() < 7e-4, "{lower}");
}

fn model(values: Vec<f64>) -> Model {
    Model::new([("w", Tensor::new(&[values.len()], values).unwrap())]).unwrap()
}

#[test]
fn a_clipped_vector_is_within_its_limit_exactly() {
    let mut random = RandomWords::new(&ByteArray([1; 16]));
    for case in 0..3000 {
        let noise = [0.001, 0.37, 1.0, 6.01, 9999.0][case % 5];
        let (shares, len, size) = (1 + case % 7, 1 + case % 4, 10_f64.powi(case as i32 % 41 - 20));
        let metrics = (0..case % 3).map(|number| (number.to_string(), (-1.0, 3.0))).collect();
        let clip = (case % 2 == 0).then_some(1.0);
        let terms = NoiseTerms {
            noise,
            epsilon: None,
            delta: 1e-5,
            clip,
            rounds: None,
            local: false,
            rate: 1.0,
            metrics,
        };
        let values: Vec<_> =
            (0..len).map(|_| size * (random.word() as i64 as f64 / 2_f64.powi(63))).collect();
        let is_clipped = values.iter().map(|x| x * x).sum::<f64>() > 1.0;
        let update = Update::new(model(values), 1).with_metric("0", 1e300).with_metric("1", -2.0);
        let mechanism =
            ClientMechanism::new(&terms, shares, 1.0, &model(vec![0.0; len]), &[false]).unwrap();
        let vector = mechanism.clipped(&update).unwrap();
        let squares: u128 = vector
            .as_chunks()
            .0
            .iter()
            .map(|it| i128::from(i64::from_le_bytes(*it)).pow(2) as u128)
            .sum();
        let limit = (WIDTH * (shares as f64).sqrt() / noise) as u128;
        assert!(squares <= limit * limit, "case {case}");
        assert!(!is_clipped || squares as f64 > 0.99 * (limit * limit) as f64, "case {case}");
    }
}

#[test]
fn lots_are_independent_between_places_and_keys() {
    let (key, other) = (PrivacyKey(ByteArray([1; 32])), PrivacyKey(ByteArray([2; 32])));
    let names: Vec<_> = (0..40_000).map(|number: u32| number.to_string()).collect();
    let drawn: Vec<_> = names.iter().filter(|name| key.draws(name, 0, 0.1)).collect();
    assert_count(drawn.len(), 4000.0);
    for (key, place) in [(&key, 1), (&other, 0), (&key.of_branch("copy"), 0)] {
        assert_count(drawn.iter().filter(|name| key.draws(name, place, 0.1)).count(), 400.0);
    }
}

#[test]
fn a_record_more_changes_only_its_own_part_in_the_steps() {
    let steps_with = |len: usize, gradient: f64| {
        let training = PrivateTraining::new(ByteArray([3; 32]));
        let steps =
            training.start(DpSgd { clip: 2.0, noise: 1.5, records: 640, batch: 64 }).unwrap();
        let step = |_| {
            let (batch, mut sum) = (steps.batch(len).unwrap(), vec![gradient; 1000]);
            steps.step(&mut sum).map(|()| (batch, sum)).unwrap()
        };
        let taken: Vec<_> = (0..steps.batches_per_epoch()).map(step).collect();
        assert!(steps.step(&mut [0.0]).is_err(), "a step without a batch");
        let charge = training.finish()[0].charge();
        assert!(steps.batch(len).is_err(), "a batch after the call");
        (taken, charge)
    };
    let ((fewer, charge), (more, same_charge)) = (steps_with(640, 0.0), steps_with(641, 0.064));
    assert_eq!((charge, charge.rate, charge.count), (same_charge, 0.1, 10));
    for ((batch, mean), (larger, other)) in fewer.iter().zip(&more) {
        assert!(larger.iter().filter(|index| **index < 640).eq(batch));
        assert!(mean.iter().zip(other).all(|(a, b)| (b - a - 0.001).abs() < 1e-8));
    }
    let variance = fewer.iter().flat_map(|(_, mean)| mean).map(|x| x * x).sum::<f64>() / 10_000.0;
    assert!((variance.sqrt() / (1.5 * 2.0 / 64.0) - 1.0).abs() < 0.03);
    assert_ne!(fewer[0], fewer[1]);
}
