//! Prints the CPU seconds of masking, unmasking and noise for `benchmarks/privacy.py`, with no transport.
//!
//!     timings MODEL UPDATE...

use std::error::Error;
use std::path::Path;

use redpoll_aggregate::Update;
use redpoll_privacy::masking::{
    HeldTicket, Openings, Peers, SigningKey, TicketClaims, TicketList, TicketSecrets, apply_masks,
};
use redpoll_privacy::noise::{ClientMechanism, PrivacyKey};
use redpoll_privacy::terms::{NoiseTerms, SecureTerms};
use redpoll_privacy::words::{ListSum, ReplyEncoding, WordSum};
use redpoll_privacy::{ByteArray, Digest};
use redpoll_tensor::checkpoint::safetensors;
use redpoll_tensor::{Data, Model};
use rustix::time::{ClockId, clock_gettime};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Does `work`, and adds the time of all threads to `seconds`.
fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let now = || {
        let time = clock_gettime(ClockId::ProcessCPUTime);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let start = now();
    work().inspect(|_| *seconds += now() - start)
}

fn secure_mean(old: &Model, updates: &[Update]) -> Result<Model> {
    let terms = SecureTerms { min: 5, colluders: 1, group: 64, precision: 28 };
    let (encoding, mut seconds, mut sites) =
        (ReplyEncoding::new(terms, old, None), vec![0.0; updates.len()], Vec::new());
    for (number, update) in updates.iter().enumerate() {
        sites.push(timed(&mut seconds[number], || {
            let (layout, words) = encoding.encode(update)?;
            let claims = TicketClaims {
                name: number.to_string(),
                layout: layout.digest()?,
                ..<_>::default()
            };
            let secrets =
                TicketSecrets { exchange: ByteArray::random()?, mask: ByteArray::random()? };
            Ok((
                HeldTicket::issue(claims, terms, secrets, &SigningKey::new(&ByteArray::random()?)),
                layout,
                words,
            ))
        })?);
    }
    let (list, layout) =
        (TicketList(sites.iter().map(|site| site.0.ticket.clone()).collect()), sites[0].1.clone());
    let mut sum = ListSum::default();
    for ((held, _, mut words), seconds) in sites.into_iter().zip(&mut seconds) {
        timed(seconds, || Ok(apply_masks(&held.masks(&list, &Peers::default())?, &mut words)?))?;
        sum.add(words.into(), Some(Openings::default().open(&held, &list.digest())?));
    }
    seconds.sort_by(f64::total_cmp);
    println!("mask {}", seconds[seconds.len() / 2]);
    let mut seconds = 0.0;
    let mean = timed(&mut seconds, || {
        assert!(sum.is_intact(encoding.words(&layout))?);
        Ok(encoding.decode(&layout, &WordSum(vec![sum]))?.update.model)
    });
    println!("unmask {seconds}");
    mean
}

fn clip_and_noise(old: &Model, update: &Update) -> Result<f64> {
    let (epsilon, rounds, local, metrics) = Default::default();
    let terms = NoiseTerms {
        noise: 1.0,
        delta: 1e-5,
        clip: Some(1.0),
        rate: 1.0,
        epsilon,
        rounds,
        local,
        metrics,
    };
    let (buffers, mut seconds) = (vec![false; old.data().len()], 0.0);
    timed(&mut seconds, || {
        let mechanism = ClientMechanism::new(&terms, 1, 1.0, old, &buffers)?;
        let mut vector = mechanism.clipped(update)?;
        PrivacyKey(ByteArray::random()?).add_noise("a", 0, &Digest::default(), &mut vector)?;
        Ok(mechanism.release(&WordSum::of(vector), 1.0)?)
    })?;
    Ok(seconds)
}

fn main() -> Result<()> {
    let read = |path: String| -> Result<Model> {
        Ok(safetensors::read(&Data::open(Path::new(&path))?)?.copied()?)
    };
    let models = std::env::args().skip(1).map(read).collect::<Result<Vec<_>>>()?;
    let (old, updates) = models.split_first().ok_or("give a model and its updates")?;
    let updates: Vec<_> = updates.iter().map(|model| Update::new(model.clone(), 1000)).collect();
    let (found, exact) = (secure_mean(old, &updates)?, updates.len() as f64);
    let mut error = 0.0_f64;
    for (name, tensor) in found.iter() {
        let mut rest = tensor.to_f64()?;
        for tensor in updates.iter().filter_map(|update| update.model.get(name)) {
            rest.iter_mut().zip(tensor.to_f64()?).for_each(|(rest, x)| *rest -= x / exact);
        }
        error = rest.iter().fold(error, |most, x| most.max(x.abs()));
    }
    println!("error {error}");
    let mut seconds =
        updates.iter().take(3).map(|it| clip_and_noise(old, it)).collect::<Result<Vec<_>>>()?;
    seconds.sort_by(f64::total_cmp);
    println!("noise {}", seconds[seconds.len() / 2]);
    Ok(())
}
