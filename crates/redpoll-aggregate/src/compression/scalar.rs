//! The schemes, one element at a time: the reference for the vector kernels.

use super::kernels::LARGEST;
use super::scheme::Scheme;

/// The coded bytes of `differences`, and the differences that the bytes decode to.
pub(super) fn code(scheme: Scheme, differences: &[f32]) -> Option<(Vec<u8>, Vec<f32>)> {
    if differences.iter().any(|value| value.is_nan() || value.abs() > LARGEST) {
        return None;
    }
    let (mut coded, mut decoded) = (Vec::new(), Vec::new());
    for block in differences.chunks(scheme.block()) {
        let top = if scheme == Scheme::Int4 { 7.0 } else { 127.0 };
        let scale = block.iter().map(|value| value.abs()).fold(0.0, f32::max) / top;
        let level = |index: usize| match scale == 0.0 {
            true => 0,
            false => (block[index] / scale).round_ties_even().clamp(-top, top) as i8,
        };
        let mut kept: Vec<_> = (0..block.len()).collect();
        coded.extend(scale.to_le_bytes());
        if let Scheme::TopK { keep } = scheme {
            // The sort is stable, so ties go to the lower index.
            kept.sort_by(|a, b| block[*b].abs().total_cmp(&block[*a].abs()));
            kept.truncate(((keep * block.len() as f64).round() as usize).max(1));
            kept.sort_unstable();
            coded.extend(kept.iter().flat_map(|index| (*index as u16).to_le_bytes()));
        }
        let levels: Vec<_> = kept.iter().map(|index| level(*index) as u8).collect();
        match scheme {
            Scheme::Int4 => coded
                .extend(levels.chunks(2).map(|pair| pair[0] & 15 | pair.get(1).unwrap_or(&0) << 4)),
            _ => coded.extend(levels),
        }
        let mut values = vec![0.0; block.len()];
        kept.iter().for_each(|index| values[*index] = f32::from(level(*index)) * scale);
        decoded.extend(values);
    }
    Some((coded, decoded))
}
