//! Finds the tensors of a quantised model whose mean would be meaningless.

use crate::{DType, Layout};

/// The last parts of the names under which GPTQ, AWQ, compressed-tensors and others pack several weights, or
/// indices, into each integer.
const PACKED: [&str; 5] = ["qweight", "qzeros", "g_idx", "weight_packed", "W_q"];
/// What follows `X.weight` in the name of a tensor which shows that the weight is packed: bitsandbytes'.
const BESIDE_PACKED: [&str; 2] = [".absmax", ".quant_map"];
/// What follows `X.` in the name of the scale of an 8-bit `X.weight`.
const SCALES: [&str; 5] = ["weight_scale", "weight_scale_inv", "scale_weight", "SCB", "scales"];

/// The indices of the tensors that must be equal in all updates: packed integers, and the scales of 8-bit
/// weights. If `is_quantised`, as the model's config says, its other small integers and 8-bit
/// floats count too.
pub(crate) fn fixed_tensors(layout: &Layout, is_quantised: bool) -> Vec<usize> {
    let mut fixed = Vec::new();
    for (index, (name, spec)) in layout.iter().enumerate() {
        let dtype = spec.dtype();
        // A counter or a mask is no weight.
        if dtype.is_float() && dtype.size() > 1 || matches!(dtype, DType::I64 | DType::Bool) {
            continue;
        }
        let find = |start: &str, end: &&str| layout.specs.get_index_of(&format!("{start}{end}"));
        let module = name.strip_suffix("weight");
        let scale = module.and_then(|module| SCALES.iter().find_map(|end| find(module, end)));
        let is_mxfp4 = name.strip_suffix("_blocks").and_then(|it| find(it, &"_scales")).is_some();
        let last_part = name.rsplit('.').next().unwrap_or(name);
        let is_packed = PACKED.contains(&last_part) && !dtype.is_float()
            || is_mxfp4 && dtype == DType::U8
            || BESIDE_PACKED.iter().any(|end| find(name, end).is_some())
            || scale.is_some() && !dtype.is_float() && dtype != DType::I8;
        fixed.extend(if is_packed { Some(index) } else { scale.or(is_quantised.then_some(index)) });
    }
    fixed
}
