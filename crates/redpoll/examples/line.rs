//! Fits a line to points that five clients keep to themselves, in worker processes.
//!
//!     cargo run --example line
//!
//! Or on five workers that share a directory or a Redis with the run:
//!
//!     cargo run --example line STORE NAME    # each worker
//!     cargo run --example line STORE         # the run

use redpoll::{
    App, Context, LocalRunner, Model, Roster, Run, Settings, StoreRunner, Tensor, Update,
    UserError, Venue, Worker,
};

fn line(slope: f64, offset: f64) -> Result<Model, UserError> {
    Ok(Model::new([("line", Tensor::new(&[2], vec![slope, offset])?)])?)
}

fn parameters(model: &Model) -> Result<(f64, f64), UserError> {
    let values = model.get("line").ok_or("the model has no line")?.to_vec::<f64>()?;
    Ok((values[0], values[1]))
}

/// Each client sees its own stretch of y = 3x + 1.
fn train(model: Model, ctx: &mut Context) -> Result<Option<Update>, UserError> {
    let start = ctx.index.unwrap_or(0) as f64 * 0.4 - 1.0;
    let (mut slope, mut offset) = parameters(&model)?;
    let mut loss = 0.0;
    for x in (0..20).map(|step| start + f64::from(step) * 0.02) {
        let error = slope * x + offset - (3.0 * x + 1.0);
        (slope, offset) = (slope - 0.1 * error * x, offset - 0.1 * error);
        loss += error * error / 20.0;
    }
    Ok(Some(Update::new(line(slope, offset)?, 20).with_metric("loss", loss)))
}

fn main() -> Result<(), UserError> {
    let app = App::new("1").init(|_| line(0.0, 0.0)).train(train);
    app.serve_if_worker();

    let settings = Settings::new(Roster::Count(5));
    let mut run = match &std::env::args().collect::<Vec<_>>()[..] {
        [_, store, name] => {
            let mut worker = Worker::new(name);
            worker.once = true;
            return Ok(Venue::store(store)?.serve(&app, &worker)?);
        }
        [_, store] => Run::new(app, settings, StoreRunner::new(store)?)?,
        _ => Run::new(app, settings, LocalRunner::default())?,
    };
    for round in run.rounds(50) {
        let round = round?;
        println!("round {}: loss {:.6}", round.number, round.metrics["train.loss"]);
    }
    let (slope, offset) = parameters(run.model())?;
    println!("y = {slope:.2}x + {offset:.2}");
    Ok(())
}
