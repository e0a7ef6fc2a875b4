//! Gives the decoders of compressed updates any bytes: as a whole value, as a tensor's blocks, and as
//! changes to a sound update. `make fuzz` also fails on any allocation of over 1 MiB.

#![no_main]

use libfuzzer_sys::fuzz_target;
use redpoll_aggregate::compression::{CodedDifference, Compression, Feedback, encode};
use redpoll_aggregate::elements::all_finite;
use redpoll_tensor::codec::{Encoded, decode};
use redpoll_tensor::{DType, Data, Model, Spec, Tensor, Value};

const SCHEMES: [&str; 5] = ["int8", "int4", "topk", "topk:keep=0.0001", "topk:keep=0.3"];
const DTYPES: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

/// A model of zeros, with a tensor that is coded and one that is not.
fn base(dtype: DType, elements: usize) -> Model {
    let zeros = |len: usize| {
        Tensor::from_data(Spec::new(dtype, &[len]).unwrap(), vec![0; len * dtype.size()].into())
    };
    Model::new([("w", zeros(elements).unwrap()), ("b", zeros(3).unwrap())]).unwrap()
}

/// What a peer sends. `way` says how `bytes` go into it.
fn sent(way: u8, bytes: &[u8], sound: Value) -> Option<Value> {
    match (way % 3, sound) {
        (0, _) => decode(&bytes.to_vec().into()).ok(),
        (1, Value::List(mut tensors)) => {
            let Value::Bytes(blocks) = &tensors[0] else { return None };
            let repeated: Vec<u8> = bytes.iter().copied().cycle().take(blocks.len()).collect();
            tensors[0] = Data::from(repeated).into();
            Some(Value::List(tensors))
        }
        (_, sound) => {
            let mut encoding = Vec::new();
            Encoded::new(&sound).unwrap().append_to(&mut encoding).unwrap();
            for &[low, high, byte] in bytes.as_chunks().0 {
                let at = usize::from(u16::from_le_bytes([low, high])) % encoding.len();
                encoding[at] = byte;
            }
            decode(&encoding.into()).ok()
        }
    }
}

fuzz_target!(|input: &[u8]| {
    let Some((&[way, scheme, dtype, size, start], bytes)) = input.split_first_chunk() else {
        return;
    };
    let compression: Compression = SCHEMES[usize::from(scheme) % SCHEMES.len()].parse().unwrap();
    let dtype = DTYPES[usize::from(dtype) % DTYPES.len()];
    let base = base(dtype, 1024 + 33 * usize::from(size));
    let (sound, _) =
        encode(compression, &base, base.data(), &[false; 2], &Feedback::new()).unwrap();

    let difference = sent(way, bytes, sound.to_value())
        .and_then(|value| CodedDifference::from_value(compression, value).ok());
    let Some(model) = difference.and_then(|it| it.applied_to(&base).ok()) else { return };
    let (data, start) = (&model.data()[0], usize::from(start) * 7);
    let whole = data.to_vec().unwrap();
    assert_eq!(data.slice(start, 101).unwrap().to_vec().unwrap(), whole[start..][..101]);
    // Only a tensor that travels exactly is in memory, and the run checks its values as any others.
    assert!(data.in_memory().is_some() || all_finite(dtype, &whole));
});
