//! The Rust API, as its users see it.

use redpoll::{
    AggregateError, Aggregator, App, LocalRunner, Model, Options, Roster, Run, RunError, Settings,
    Strategy, Tensor, Update, Value,
};

fn scalar(x: f32) -> Model {
    Model::new([("x", Tensor::new(&[], vec![x]).unwrap())]).unwrap()
}

fn read(model: &Model) -> f32 {
    model.get("x").unwrap().to_vec::<f32>().unwrap()[0]
}

#[test]
fn an_aggregator_refuses_a_bad_update_and_outlasts_a_snapshot() {
    let mut options = Options::from("fedavgm".parse::<Strategy>().unwrap());
    options.model = Some(scalar(0.0));
    let mut aggregator = Aggregator::new(options).unwrap();
    aggregator.contribute("a", &Update::new(scalar(1.0), 5)).unwrap();
    let refused = aggregator.contribute("b", &Update::new(scalar(f32::NAN), 5));
    assert!(
        matches!(refused, Err(AggregateError::BadUpdate(bad)) if (bad.peer(), bad.tensor()) == ("b", Some("x")))
    );
    assert_eq!(read(&aggregator.aggregate().unwrap().model), 1.0);

    let mut snapshot = Vec::new();
    aggregator.snapshot(&mut snapshot).unwrap();
    let mut aggregator = Aggregator::restore(&snapshot.into(), Options::default()).unwrap();
    aggregator.contribute("a", &Update::new(scalar(2.0), 5)).unwrap();
    assert_eq!(read(&aggregator.aggregate().unwrap().model), 2.9);
}

#[test]
fn a_strategy_of_ones_own_keeps_its_state_across_a_resume() {
    redpoll::register_strategy("tally", &[("step", 1.0)], |step| {
        let before = step.state.get("tally").and_then(Value::as_f64).unwrap_or(0.0);
        let tally = before + step.options[0].1 * step.updates.len() as f64;
        step.state.insert("tally".into(), tally.into());
        Ok(scalar(tally as f32))
    })
    .unwrap();
    let out = tempfile::tempdir().unwrap();
    for (last, expected) in [(2, 3.0), (5, 7.5)] {
        let app = App::new("1")
            .init(|_| Ok(scalar(0.0)))
            .train(|model, _| Ok(Some(Update::new(model, 1))));
        let mut settings = Settings::new(Roster::Count(3));
        (settings.strategy, settings.out) =
            ("tally:step=0.5".parse().unwrap(), Some(out.path().into()));
        let mut run = Run::new(app, settings, LocalRunner::default().workers(0)).unwrap();
        assert_eq!(read(&run.rounds(last).last().unwrap().unwrap().model), expected);
    }
}

#[test]
fn a_hook_that_panics_fails_its_client() {
    let app = App::new("1").init(|_| Ok(scalar(0.0))).train(|model, ctx| {
        assert_ne!(ctx.index, Some(1), "no data");
        Ok(Some(Update::new(model, 1)))
    });
    let mut run =
        Run::new(app, Settings::new(Roster::Count(3)), LocalRunner::default().workers(0)).unwrap();
    let Some(Err(RunError::RoundFailed(failed))) = run.rounds(1).next() else {
        panic!("the round passed")
    };
    assert!(failed.failures.len() == 1 && failed.failures["1"].contains("no data"));
}

#[test]
fn a_round_of_ones_own_sends_each_client_its_own_and_keeps_any_value_as_the_model() {
    use std::sync::{Arc, Mutex};

    use redpoll::metrics::{Histogram, Pooled};
    use redpoll::{AppRound, Server, ServerCall};

    let kept = Arc::new(Mutex::new(None));
    let keeps = kept.clone();
    let app = App::new("1")
        .query("ages", |_, ctx| Ok(Histogram::new(&[ctx.clients as f64], &[0.0, 8.0])?.into()))
        .init(|ctx| {
            let ages = Pooled::from_value(Server::of(ctx)?.ask("ages", Value::None)?.sum()?)?;
            Ok(Model::of_value(ages.headline().to_string().into()))
        })
        .train(|model, ctx| {
            let text = format!("{:?} {:?}", model.to_value(), ctx.extra);
            Ok(Some(Update::new(Model::of_value(text.into()), 1)))
        })
        .round(move |model, server| {
            *keeps.lock().unwrap() = Some(server.clone());
            let call = ServerCall::from(model).with_each_value([("1", Value::Int(7))]).unchecked();
            let replies = server.train(call)?;
            assert_eq!(replies.clients()?, ["1"]);
            if server.round() == 2 {
                server.ask("unknown", Value::None)?;
            }
            Ok(replies.update("1")?.ok_or("no update")?.model)
        });
    let runner = LocalRunner::default().workers(0);
    let mut run = Run::new(app, Settings::new(Roster::Count(3)), runner).unwrap();
    let rounds: Vec<_> = run.rounds(2).collect();
    assert_eq!(run.model().to_value(), r#"Str("4") Int(7)"#.into());
    assert!(matches!(&rounds[1], Err(RunError::Invalid(why)) if why.contains("no query called")));
    let late = kept.lock().unwrap().take().unwrap().clients().unwrap_err();
    assert!(late.to_string().contains("after their round"));
}

#[test]
fn a_site_applies_its_policy_and_gets_the_best_model() {
    use redpoll::{Deliver, SafeError, StoreRunner, Venue, Worker};

    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("study.rs"), "the code").unwrap();
    let app = App::new("1").named("study").source_file(path("study.rs"));
    let app = app
        .init(|_| Ok(scalar(0.0)))
        .train(|model, ctx| match ctx.config.contains_key("column") {
            true => Err(SafeError("that column is missing".into()).into()),
            false => Ok(Some(Update::new(scalar(read(&model) + 1.0), 1))),
        })
        .test(|model, _| Ok([("off".into(), (f64::from(read(&model)) - 2.0).abs())].into()));

    let (mut worker, venue) = (Worker::new("north"), Venue::store(path("store")).unwrap());
    (worker.dir, worker.in_process) = (path("north"), true);
    (worker.allow_config, worker.save_model) = (Some(vec!["column".into()]), Some(path("got.npz")));
    let served = app.clone();
    std::thread::spawn(move || venue.serve(&served, &worker).unwrap());

    let run_with = |key: Option<&str>| {
        let mut settings = Settings::new(Roster::Names(vec!["north".into()]));
        settings.config.extend(key.map(|key| (key.into(), Value::Int(1))));
        (settings.same_code, settings.keep_best) = (true, Some("test.off:min".into()));
        (settings.patience, settings.deliver) = (Some(2), Deliver::Best);
        Run::new(app.clone(), settings, StoreRunner::new(path("store")).unwrap()).unwrap()
    };
    let [found] = &run_with(Some("rows")).check().unwrap()[..] else { panic!("not one client") };
    assert_eq!((found.has_code, found.accepts_terms), (Some(true), Some(false)));
    assert!(found.problem.as_ref().unwrap().contains("--allow-config"));

    let failure = run_with(Some("column")).rounds(1).next().unwrap().unwrap_err();
    assert!(failure.to_string().contains("that column is missing"));

    assert_eq!(run_with(None).rounds(9).map(|it| it.unwrap().number).last(), Some(4));
    let is_saved = |_| {
        std::thread::sleep(std::time::Duration::from_millis(50));
        path("got.npz").exists()
    };
    assert!((0..600).any(is_saved));
    assert_eq!(Model::load(path("got.npz")).unwrap(), scalar(2.0));
}

#[test]
fn the_rounds_end_after_an_error() {
    let app = App::new("1").init(|_| Ok(scalar(0.0)));
    let app = app.train(|model, _| Ok(Some(Update::new(model, 1))));
    let app = app.export(|_, _, _| Err("no export".into()));
    let runner = LocalRunner::default().workers(0);
    let mut run = Run::new(app, Settings::new(Roster::Count(1)), runner).unwrap();
    let outcomes: Vec<_> = run.rounds(1).take(5).map(|round| round.is_ok()).collect();
    assert_eq!(outcomes, [true, false]);
}
