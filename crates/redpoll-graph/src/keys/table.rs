//! Numbers keys that the caller hashes and compares, since both may fail.

use hashbrown::HashTable;

use crate::TaskId;

/// A key's hash, folded to 32 bits to keep the table small.
#[derive(Clone, Copy, PartialEq)]
pub struct KeyHash(u32);

impl KeyHash {
    /// Folds `hash`, whose bits need not be well mixed.
    #[inline]
    pub fn new(hash: u64) -> Self {
        Self((hash ^ hash >> 32) as u32)
    }

    /// Python hashes a small integer as itself, and the table needs all bits to vary.
    #[inline]
    fn mixed(self) -> u64 {
        u64::from(self.0).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

/// Distinct keys, numbered from 0 in the order in which they were added.
pub struct KeyTable<K> {
    keys: Vec<K>,
    table: HashTable<(KeyHash, TaskId)>,
}

impl<K> KeyTable<K> {
    /// A table of `keys`, which must be distinct.
    pub fn new<E>(keys: Vec<K>, hash: impl FnMut(&K) -> Result<KeyHash, E>) -> Result<Self, E> {
        // With all hashes computed first, the processor can overlap the cache misses of the
        // inserts.
        let hashes = keys.iter().map(hash).collect::<Result<Vec<_>, E>>()?;
        let mut this = Self { table: HashTable::with_capacity(keys.len()), keys };
        (0..).zip(hashes).for_each(|(id, hash)| this.insert(hash, id));
        Ok(this)
    }

    fn insert(&mut self, hash: KeyHash, id: TaskId) {
        self.table.insert_unique(hash.mixed(), (hash, id), |entry| entry.0.mixed());
    }

    /// Adds a key that is not in the table, and returns its number.
    pub fn push(&mut self, key: K, hash: KeyHash) -> TaskId {
        let id = self.keys.len() as TaskId;
        self.insert(hash, id);
        self.keys.push(key);
        id
    }

    /// The number of the key that has `hash` and `is_equal`.
    #[inline]
    pub fn find<E>(
        &self,
        hash: KeyHash,
        is_equal: impl Fn(&K) -> Result<bool, E>,
    ) -> Result<Option<TaskId>, E> {
        for &(other, id) in self.table.iter_hash(hash.mixed()) {
            if other == hash && is_equal(&self.keys[id as usize])? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// All keys, by number.
    pub fn keys(&self) -> &[K] {
        &self.keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_with_one_hash_are_told_apart_by_a_comparison_that_may_fail() {
        let hash = KeyHash::new(7);
        let mut table = KeyTable::new(vec!["a", "b"], |_| Ok::<_, ()>(hash)).unwrap();
        assert_eq!(table.push("c", hash), 2);
        let find = |key| table.find(hash, |other| Ok::<_, ()>(*other == key)).unwrap();
        assert_eq!(["a", "b", "c", "d"].map(find), [Some(0), Some(1), Some(2), None]);
        assert_eq!(table.find(hash, |_| Err(())), Err(()));
        assert_eq!(table.find(KeyHash::new(8), |_| Err(())), Ok(None));
    }
}
