//! Tests of records.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{all_bits, from_value, raw, to_value};
use crate::{Tensor, Value};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Example {
    #[serde(with = "all_bits")]
    seed: u64,
    names: Vec<String>,
    metrics: BTreeMap<String, f64>,
    limit: Option<u32>,
    #[serde(with = "raw", default)]
    content: Value,
}

fn fields(content: Value) -> Vec<(&'static str, Value)> {
    vec![
        ("seed", Value::Int(-1)),
        ("names", Value::List(vec!["a".into()])),
        ("metrics", Value::dict([("loss", 0.5.into())])),
        ("limit", Value::None),
        ("content", content),
    ]
}

#[test]
fn a_struct_is_a_dict_in_the_order_of_its_fields_and_shares_its_tensors() {
    let tensor = Tensor::new(&[2], vec![1_f32, 2.0]).unwrap();
    let address = tensor.data().in_memory().unwrap().as_ptr();
    let value = Value::dict(fields(tensor.into()));
    let example: Example = from_value(value.clone()).unwrap();
    assert_eq!((example.seed, example.limit), (u64::MAX, None));
    let Value::Tensor(kept) = &example.content else { panic!("{:?}", example.content) };
    assert_eq!(kept.data().in_memory().unwrap().as_ptr(), address);
    assert_eq!(format!("{:?}", to_value(&example)), format!("{value:?}"));
}

#[test]
fn unknown_keys_are_ignored_and_a_fault_names_its_field() {
    let read = |name: &'static str, value: Option<Value>| {
        let others = fields(Value::None).into_iter().filter(|(other, _)| *other != name);
        let dict = Value::dict(others.chain(value.map(|value| (name, value))));
        from_value::<Example>(dict).map_or_else(|error| error.to_string(), |_| "ok".into())
    };
    assert_eq!(read("later", Some(Value::Tuple(vec![]))), "ok");
    assert_eq!([read("limit", None), read("content", None)], ["ok"; 2]);
    assert_eq!(read("names", None), "names can't be None");
    assert_eq!(read("limit", Some(Value::Int(-1))), "limit can't be an int");
    assert_eq!(read("names", Some(Value::List(vec![true.into()]))), "names can't be a list");
    let list = from_value::<Example>(Value::List(vec![])).unwrap_err();
    assert_eq!(list.to_string(), "expected a dict, found a list");
}
