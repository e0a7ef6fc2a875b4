//! Whatever the bytes, each parser gives a model or an error: it never panics, and never trusts a
//! length. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make for a longer or another search.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use redpoll_tensor::codec::{Encoded, decode};
use redpoll_tensor::{DType, Key, Model, Spec, Tensor, Value};

fn config() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        (config.cases, config.rng_seed) = (1500, RngSeed::Fixed(1));
    }
    config
}

/// What parsers branch on.
const TOKENS: &[&[u8]] = &[
    &[0xff; 8],
    &[0xff, 0xff, 0xff, 0x7f],
    &[0; 4],
    b"18446744073709551615",
    b"4294967296",
    b"0",
    b"-1",
    b"True",
    b">f8",
    b"|O",
    b"[",
    b"(",
    b")",
    b",",
    b"'",
    b"\"",
    b"null",
    b"../",
    b"\\u0000",
];

#[derive(Clone, Debug)]
enum Edit {
    Set(u8),
    Overwrite(&'static [u8]),
    Insert(&'static [u8]),
    Remove,
    Cut,
}

fn edits() -> impl Strategy<Value = Vec<(Index, Edit)>> {
    let edit = prop_oneof![
        4 => any::<u8>().prop_map(Edit::Set),
        4 => select(TOKENS).prop_map(Edit::Overwrite),
        1 => select(TOKENS).prop_map(Edit::Insert),
        1 => Just(Edit::Remove),
        1 => Just(Edit::Cut),
    ];
    prop::collection::vec((any::<Index>(), edit), 1..4)
}

fn edited(mut bytes: Vec<u8>, edits: &[(Index, Edit)]) -> Vec<u8> {
    for (place, edit) in edits {
        let at = place.index(bytes.len() + 1);
        let (len, new) = match edit {
            Edit::Set(byte) => (1, std::slice::from_ref(byte)),
            Edit::Overwrite(token) => (token.len(), *token),
            Edit::Insert(token) => (0, *token),
            Edit::Remove => (1, &[][..]),
            Edit::Cut => (bytes.len(), &[][..]),
        };
        bytes.splice(at..bytes.len().min(at + len), new.iter().copied());
    }
    bytes
}

fn tensor() -> impl Strategy<Value = Tensor> {
    (select(DType::ALL), prop::collection::vec(0..4_usize, 0..4)).prop_map(|(dtype, shape)| {
        let spec = Spec::new(dtype, &shape).unwrap();
        let bytes: Vec<_> = (0..spec.bytes()).map(|n| n as u8).collect();
        Tensor::from_data(spec, bytes.into()).unwrap()
    })
}

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::None),
        any::<bool>().prop_map(Value::Bool),
        any::<i64>().prop_map(Value::Int),
        (-1e9..1e9).prop_map(Value::Float),
        ".{0,5}".prop_map(Value::Str),
        prop::collection::vec(any::<u8>(), 0..9).prop_map(|bytes| Value::Bytes(bytes.into())),
        tensor().prop_map(Value::Tensor),
    ];
    leaf.prop_recursive(3, 12, 4, |inner| {
        let key = prop_oneof![".{0,3}".prop_map(Key::Str), any::<i64>().prop_map(Key::Int)];
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::List),
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::Tuple),
            prop::collection::vec((key, inner), 0..4).prop_map(Value::dict),
        ]
    })
}

fn encoded(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    Encoded::new(value).unwrap().append_to(&mut bytes).unwrap();
    bytes
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn values(value in value(), edits in edits()) {
        let bytes = encoded(&value);
        prop_assert_eq!(decode(&bytes.clone().into()).unwrap(), value);
        let bytes = edited(bytes, &edits);
        if let Ok(value) = decode(&bytes.clone().into()) {
            prop_assert_eq!(encoded(&value), bytes);
        }
    }

    #[test]
    fn records_of_models(value in value(), edits in edits()) {
        let record = Model::of_value(value.clone()).to_short_record();
        prop_assert_eq!(Model::from_record(record.clone()).unwrap().to_value(), value);
        let found = decode(&edited(encoded(&record), &edits).into()).and_then(Model::from_record);
        if let Ok(model) = found {
            prop_assert!(Model::from_record(model.to_record()).is_ok());
        }
    }

    #[test]
    fn checkpoints(
        name in select(&["a.safetensors", "a.npy", "a.npz", "index.json"][..]),
        tensors in prop::collection::vec(tensor(), 1..3),
        is_nested: bool,
        edits in edits(),
    ) {
        let has_float8 = tensors.iter().any(|it| it.spec().dtype().is_float8());
        let name = if has_float8 && name.contains(".np") { "a.safetensors" } else { name };
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(name);
        let count = if matches!(name, "a.npy" | "index.json") { 1 } else { 2 };
        let model = Model::new(["0", "é"].into_iter().zip(tensors).take(count)).unwrap();
        let model = match is_nested && count == 2 {
            true => Model::of_value(Value::List(vec![model.to_value(), "relu".into()])),
            false => model,
        };
        if name == "index.json" {
            model.save(folder.path().join("a.safetensors")).unwrap();
            std::fs::write(&path, r#"{"weight_map": {"0": "a.safetensors"}}"#).unwrap();
        } else {
            model.save(&path).unwrap();
        }
        prop_assert!(Model::load(&path).unwrap().iter().eq(model.iter()));

        let bytes = edited(std::fs::read(&path).unwrap(), &edits);
        std::fs::write(&path, &bytes).unwrap();
        match Model::load(&path) {
            Ok(found) => prop_assert!(found.copied().unwrap().layout().bytes() <= bytes.len().max(216)),
            Err(error) => prop_assert!(error.to_string().contains(folder.path().to_str().unwrap()), "{error}"),
        }
    }
}

#[test]
fn a_value_that_is_nested_without_end_is_refused() {
    let list_of_one = [&[11][..], &1_u64.to_le_bytes()].concat();
    let structure = list_of_one.repeat(100_000);
    let bytes = [&b"RPV\x01"[..], &(structure.len() as u32).to_le_bytes(), &structure].concat();
    assert!(decode(&bytes.into()).unwrap_err().to_string().contains("nested more than 64"));
}
