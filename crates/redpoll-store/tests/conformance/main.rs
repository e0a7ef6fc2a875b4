//! What every back end must do.

mod servers;

use std::time::Duration;

use redpoll_store::{Address, Claim, Condition, Error, Holder, Space, Terms};
use redpoll_tensor::{Spool, Value};
use servers::{Server, wait_until};

#[test]
fn a_directory() {
    let folder = tempfile::tempdir().unwrap();
    conforms(folder.path().join("not/yet").to_str().unwrap());
}

#[test]
fn a_redis() {
    let server = Server::start(false);
    conforms(&format!("redis://127.0.0.1:{}/3", server.port));
}

#[test]
fn a_cluster() {
    let nodes = Server::cluster();
    conforms(&format!("redis+cluster://127.0.0.1:{}", nodes[1].port));
}

fn conforms(store: &str) {
    let address = Address::parse(store).unwrap();
    let cases: [fn(&Space); 7] = [
        an_unknown_space_is_empty,
        every_size_comes_back,
        any_text_is_a_key,
        conditions_hold,
        a_conditional_put_loses_no_update,
        values_expire,
        a_key_has_one_holder,
    ];
    for (number, case) in cases.iter().enumerate() {
        let space = Space::new(&address, format!("case {{{number}}}/.."));
        case(&space);
        space.clear().unwrap();
        assert_eq!(keys(&space), [""; 0]);
    }
    spaces_are_apart(&address);
}

fn keys(space: &Space) -> Vec<String> {
    space.list().unwrap().entries.into_iter().map(|entry| entry.key).collect()
}

fn get(space: &Space, key: &str) -> Option<Value> {
    space.get(key).unwrap().map(|(_, value)| value)
}

fn on(condition: Condition) -> Terms {
    Terms { condition, ..Terms::default() }
}

/// A value whose encoding has `size` bytes.
fn of_size(size: usize) -> Value {
    Value::Bytes((17..size).map(|at| (at % 251) as u8).collect::<Vec<_>>().into())
}

fn an_unknown_space_is_empty(space: &Space) {
    assert_eq!((keys(space).len(), get(space, "a")), (0, None));
    assert!(!space.remove("a", Condition::Always).unwrap());
    space.sweep().unwrap();
}

fn every_size_comes_back(space: &Space) {
    const STRIDE: usize = (512 << 10) - 64;
    let edges = [17, 16 << 10, STRIDE, STRIDE + 6, 2 * STRIDE, 9 * STRIDE + 7];
    for size in edges.into_iter().flat_map(|edge| [edge, edge + 1]).chain([18]) {
        let value = of_size(size);
        let id = space.put("a", &value, Terms::default()).unwrap();
        let (entry, found) = space.get("a").unwrap().unwrap();
        assert_eq!((Some(entry.id), entry.size, entry.expires), (id, size, None));
        assert_eq!(found, value);
        assert_eq!(space.download("a", &mut Spool::default()).unwrap(), Some(value));
        assert_eq!(space.list().unwrap().entries, [entry]);
    }
    let long_structure =
        Value::List(vec![Value::Str("x".repeat(3 * STRIDE)), of_size(17), of_size(99)]);
    space.put("a", &long_structure, Terms::default()).unwrap();
    assert_eq!(get(space, "a"), Some(long_structure));
}

fn any_text_is_a_key(space: &Space) {
    let long = "é".repeat(512);
    let mut all = [
        "a:b", "a/b", "a_b", "..", ".", "*", "{}", "{a}", " a ", "é", "e\u{301}", "A", "a", "\0\n",
        "lock", &long,
    ];
    all.sort_unstable();
    for key in all {
        space.put(key, &key.into(), Terms::default()).unwrap();
    }
    assert_eq!(keys(space), all);
    assert!(all.iter().all(|key| get(space, key) == Some((*key).into())));
}

fn conditions_hold(space: &Space) {
    for value in [of_size(20), of_size(1 << 20)] {
        let first = space.put("a", &value, on(Condition::Absent)).unwrap().unwrap();
        assert_eq!(space.put("a", &of_size(1 << 19), on(Condition::Absent)).unwrap(), None);
        assert_eq!(get(space, "a").as_ref(), Some(&value));
        let second = space.put("a", &value, on(Condition::Is(first))).unwrap().unwrap();
        assert_eq!(space.put("a", &Value::None, on(Condition::Is(first))).unwrap(), None);
        assert!(!space.remove("a", Condition::Is(first)).unwrap());
        assert!(space.remove("a", Condition::Is(second)).unwrap());
        assert_eq!(space.put("a", &value, on(Condition::Is(second))).unwrap(), None);
    }
}

fn a_conditional_put_loses_no_update(space: &Space) {
    let increment = || loop {
        let (entry, value) = space.get("count").unwrap().unzip();
        let next = value.and_then(|value| value.as_f64()).unwrap_or(0.0) + 1.0;
        let unchanged = on(Condition::unchanged(entry.map(|entry| entry.id)));
        if space.put("count", &next.into(), unchanged).unwrap().is_some() {
            break;
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..25).for_each(|_| increment()));
        }
    });
    assert_eq!(get(space, "count"), Some(100.0.into()));
}

fn values_expire(space: &Space) {
    let lasting = |millis| Terms { ttl: Some(Duration::from_millis(millis)), ..Terms::default() };
    space.put("kept", &of_size(20), lasting(1)).unwrap();
    space.put("kept", &of_size(20), Terms::default()).unwrap();
    space.put("long", &of_size(1 << 20), lasting(3_600_000)).unwrap();
    space.put("large", &of_size(1 << 20), lasting(100)).unwrap();
    space.put("small", &of_size(20), lasting(100)).unwrap();
    wait_until(|| get(space, "small").is_none());
    assert_eq!(keys(space), ["kept", "long"]);
    let long = space.entry("long").unwrap().unwrap();
    assert_eq!(long.expires, Some(long.written + 3_600_000));
    assert!(!space.remove("large", Condition::Always).unwrap());
    assert!(space.put("small", &Value::None, on(Condition::Absent)).unwrap().is_some());
}

fn a_key_has_one_holder(space: &Space) {
    let first = Claim::take(space, "a", 1.into(), false).unwrap();
    assert!(matches!(Claim::take(space, "a", 2.into(), false), Err(Error::KeyInUse { .. })));
    space.clear().unwrap();
    first.announce(3.into());
    let holder = Holder::of(space, "a").unwrap().unwrap();
    assert_eq!(
        (holder.token, holder.since, holder.details),
        (first.token(), first.since(), 3.into())
    );
    let second = Claim::take(space, "a", 4.into(), true).unwrap();
    assert!(first.check().is_err());
    drop(first);
    assert_eq!(Holder::all(space).unwrap()[0].token, second.token());
    drop(second);
    assert!(Holder::all(space).unwrap().is_empty());
}

fn spaces_are_apart(address: &Address) {
    let names = ["*", "a", "a:b", "a}:{b", "é/.."];
    for name in names {
        Space::new(address, name).put("key", &name.into(), Terms::default()).unwrap();
    }
    Space::new(address, "*").clear().unwrap();
    assert_eq!(Space::names(address).unwrap(), names[1..]);
    assert!(
        names[1..]
            .iter()
            .all(|name| get(&Space::new(address, *name), "key") == Some((*name).into()))
    );
}
