//! Which node of a cluster has which slots.

use redis::Value;

use crate::address::Node;

/// The slot of a key without braces, or of the tag between a key's braces.
pub(super) fn slot(key: &str) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % 16384
}

/// The first slot of each range, with its primary, in order. It is never empty.
pub(super) struct Topology(Vec<(u16, Node)>);

impl Topology {
    pub(super) fn of_one(node: Node) -> Self {
        Self(vec![(0, node)])
    }

    /// Reads what `asked` answered to `CLUSTER SLOTS`.
    pub(super) fn parse(reply: Value, asked: &Node) -> Option<Self> {
        let range = |range: &Value| {
            let [Value::Int(first), _, primary, ..] = range.as_sequence()? else { return None };
            let [host, Value::Int(port), ..] = primary.as_sequence()? else { return None };
            let host: Option<String> = super::reply::parse(host.clone()).ok()?;
            let node = asked.named(&host.unwrap_or_default(), (*port).try_into().ok()?);
            Some((u16::try_from(*first).ok()?, node))
        };
        let mut ranges = reply.as_sequence()?.iter().map(range).collect::<Option<Vec<_>>>()?;
        ranges.sort_by_key(|(first, _)| *first);
        (!ranges.is_empty()).then_some(Self(ranges))
    }

    /// The primary of `slot`. For an unassigned slot, a node that will reply with an error.
    pub(super) fn node_of(&self, slot: u16) -> &Node {
        &self.0[self.0.partition_point(|(first, _)| *first <= slot).saturating_sub(1)].1
    }

    /// Each node once, with one of its slots.
    pub(super) fn nodes(&self) -> impl Iterator<Item = &(u16, Node)> {
        let mut seen = std::collections::HashSet::new();
        self.0.iter().filter(move |(_, node)| seen.insert(node))
    }
}

impl Node {
    /// The node that this one has named in a reply, where an empty host means its own.
    pub(super) fn named(&self, host: &str, port: u16) -> Self {
        Self { host: if host.is_empty() { &self.host } else { host }.into(), port }
    }

    /// The node in the details of a redirection, `SLOT HOST:PORT`.
    pub(super) fn redirects_to(&self, details: &str) -> Option<Self> {
        let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
        Some(self.named(host, port.parse().ok()?))
    }
}
