//! A fleet's worker with no Python, or many of them in one process. As a client, it returns what it gets.
//!
//!     cargo run --example worker JOIN_URL NAME [COUNT]

use redpoll::{App, Endpoint, Update, UserError, Value, Venue, Worker};

fn sum(arguments: &[Value]) -> Result<Value, UserError> {
    match arguments {
        [Value::Tensor(tensor)] => Ok(tensor.to_f64()?.iter().sum::<f64>().into()),
        _ => Err("give one array".into()),
    }
}

fn main() -> Result<(), UserError> {
    let app =
        App::new("1").function("sum", sum).train(|model, _| Ok(Some(Update::new(model, 100))));
    app.serve_if_worker();

    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, name, count @ ..] = arguments.as_slice() else {
        return Err("give a join URL and a name".into());
    };
    let venue = Venue::Join(Endpoint::new(url)?);
    let Some(count) = count.first() else { return Ok(venue.serve(&app, &Worker::new(name))?) };
    let count: usize = count.parse()?;
    std::thread::scope(|scope| {
        for number in 0..count {
            let mut worker = Worker::new(format!("{name}{number}"));
            worker.in_process = true;
            let (venue, app) = (&venue, &app);
            scope.spawn(move || {
                venue.serve(app, &worker).map_err(|error| eprintln!("error: {error}"))
            });
        }
    });
    Ok(())
}
