//! A map in which a value can be left to be computed when it is first asked for.

use std::collections::{BTreeMap, btree_map};
use std::sync::LazyLock;

type Deferred<V> = LazyLock<Option<V>, Box<dyn FnOnce() -> Option<V> + Send>>;

pub struct LazyMap<K, V> {
    ready: BTreeMap<K, V>,
    /// No key is in both maps.
    deferred: BTreeMap<K, Deferred<V>>,
}

impl<K, V> Default for LazyMap<K, V> {
    fn default() -> Self {
        Self {
            ready: BTreeMap::new(),
            deferred: BTreeMap::new(),
        }
    }
}

impl<K: Ord + Clone, V> LazyMap<K, V> {
    /// Has `compute` give the key's value when that is needed, in place of any that it has now.
    pub fn defer(&mut self, key: K, compute: impl FnOnce() -> Option<V> + Send + 'static) {
        self.ready.remove(&key);
        self.deferred.insert(key, LazyLock::new(Box::new(compute)));
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        match self.deferred.get(key) {
            Some(deferred) => deferred.as_ref(),
            None => self.ready.get(key),
        }
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    /// Computes every deferred value.
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> + Clone {
        let deferred = self.deferred.iter();
        let computed = deferred.filter_map(|(key, value)| Some((key, value.as_ref()?)));
        self.ready.iter().chain(computed)
    }

    pub fn entry(&mut self, key: K) -> btree_map::Entry<'_, K, V>
    where
        V: Clone,
    {
        if let Some(deferred) = self.deferred.remove(&key)
            && let Some(value) = deferred.as_ref()
        {
            self.ready.insert(key.clone(), value.clone());
        }
        self.ready.entry(key)
    }
}
