//! Compares a transcript and a block of noise with what `tests/privacy_oracle.py` has computed.

use ring::digest::{SHA256, digest};
use serde_json::{Value as Json, json};

use crate::bytes::ByteArray;
use crate::masking::{
    CallId, HeldTicket, Openings, Peers, SigningKey, TicketClaims, TicketList, TicketSecrets,
    apply_masks,
};
use crate::noise::PrivacyKey;
use crate::terms::SecureTerms;

fn known(name: &str) -> Json {
    serde_json::from_str::<Json>(include_str!("../known_answers.json")).unwrap()[name].take()
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

#[test]
fn a_transcript_is_the_oracles() {
    let issue = |site: u8| {
        let claims = TicketClaims {
            call: CallId { run: "run".into(), branch: String::new(), round: 3, number: 7 },
            name: format!("site {site:02}"),
            request: ByteArray([1; 32]),
            layout: ByteArray([2; 32]),
            ..TicketClaims::default()
        };
        let terms = SecureTerms { min: 3, colluders: 1, group: 64, precision: 28 };
        let secrets = TicketSecrets {
            exchange: ByteArray([site + 100; 32]),
            mask: ByteArray([site + 200; 32]),
        };
        HeldTicket::issue(claims, terms, secrets, &SigningKey::new(&ByteArray([site; 32])))
    };
    let sites: Vec<_> = (0..12).map(issue).collect();
    let list = TicketList(sites.iter().map(|site| site.ticket.clone()).collect());
    let upload = |(site, held): (u64, &HeldTicket)| {
        let mut words: Vec<_> =
            (1..=20_000).flat_map(|word: u64| (word * site).to_le_bytes()).collect();
        apply_masks(&held.masks(&list, &Peers::default()).unwrap(), &mut words).unwrap();
        sha256(&words)
    };
    let key = |held| Openings::default().open(held, &list.digest()).unwrap().to_hex();
    let found = json!({
        "list": list.digest().to_hex(),
        "signatures": list.0.iter().map(|ticket| ticket.signature.to_hex()).collect::<Json>(),
        "uploads": (0..).zip(&sites).map(upload).collect::<Json>(),
        "keys": sites.iter().map(key).collect::<Json>(),
    });
    assert_eq!(found, known("transcript"));
}

#[test]
fn noise_is_the_oracles() {
    let mut vector = vec![0; 8 * 70_002];
    PrivacyKey(ByteArray([9; 32])).add_noise("a", 5, &ByteArray([1; 32]), &mut vector).unwrap();
    let first: Json =
        vector.as_chunks().0[..4].iter().map(|word| i64::from_le_bytes(*word)).collect();
    assert_eq!(json!({"first": first, "sha256": sha256(&vector)}), known("noise"));
}
