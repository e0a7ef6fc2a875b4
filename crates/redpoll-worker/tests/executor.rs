//! A worker's executor, called as a coordinator that lies might call it.

use redpoll_aggregate::Update;
use redpoll_sys::notice::to_standard_error;
use redpoll_tensor::file_pool::FilePool;
use redpoll_tensor::{Value, record};
use redpoll_worker::apps::RunHeader;
use redpoll_worker::child::StagedValue;
use redpoll_worker::client::messages::Opening;
use redpoll_worker::{App, Executor, Outcome, RunInfo, Worker};

#[test]
fn a_hook_has_the_state_of_the_run_that_calls_it_whatever_coordinator_that_names() {
    let app = App::new("1").train(|model, context| {
        context.state.insert("trained".into(), Value::Bool(true));
        Ok(Some(Update::new(model, 1)))
    });
    let (dir, mut worker) = (tempfile::tempdir().unwrap(), Worker::new("a"));
    worker.dir = dir.path().into();
    let mut executor = Executor::start(
        &worker,
        app.code(true).unwrap().into(),
        <_>::default(),
        to_standard_error(),
    )
    .unwrap();
    let (config, seeding) = Default::default();
    let opening = record::to_value(&Opening { seed: 0, clients: 1, config, seeding, terms: None });
    let argument = Value::dict([("index", Value::Int(0)), ("saves", Value::Int(0))]);
    let shared = Value::dict([
        ("round", Value::Int(1)),
        ("model", redpoll_tensor::Model::default().to_record()),
        ("config", Value::Dict(<_>::default())),
    ]);
    let shared = StagedValue::new(&shared, &FilePool::new(dir.path())).unwrap();
    for id in ["one", "another"] {
        let (coordinator, header) = ("same".into(), RunHeader::of_version("1"));
        let opening = opening.clone();
        let run = RunInfo { id: id.into(), coordinator, header, began: None, opening };
        let outcome = executor.call_hook(&run, "train", &argument, &shared, &mut || true).unwrap();
        assert!(matches!(outcome, Some(Outcome::Returned(_))));
    }
    let runs = std::fs::read_dir(dir.path().join("state")).unwrap();
    let saves = runs.map(|run| std::fs::read_dir(run.unwrap().path()).unwrap().count());
    assert_eq!(saves.collect::<Vec<_>>(), [1, 1]);
}
