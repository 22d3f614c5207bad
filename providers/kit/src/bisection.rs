//! Finds which items of a batched write the cloud rejects, by retrying smaller groups.

use cloud_api::{Error, Result};

/// Sends all `items` in one call. If the cloud rejects a call, each half is retried separately.
/// Returns the result of each call that was not split, with its items.
pub async fn bisect<T: Clone, F: Future<Output = Result<()>>>(
    items: Vec<T>,
    send: impl Fn(Vec<T>) -> F,
    is_refusal: impl Fn(&Error) -> bool,
) -> Vec<(Vec<T>, Result<()>)> {
    let mut groups = Bisection(vec![items]);
    let mut outcomes = Vec::new();
    while let Some(group) = groups.pop().filter(|group| !group.is_empty()) {
        match send(group.clone()).await {
            Err(error) if group.len() > 1 && is_refusal(&error) => groups.split(group, |_| false),
            outcome => outcomes.push((group, outcome)),
        }
    }
    outcomes
}

/// The groups that are still to be tried, as a stack.
///
/// An item fails only when it is rejected on its own, so it never gets another item's error.
pub(crate) struct Bisection<T>(Vec<Vec<T>>);

impl<T> Default for Bisection<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Bisection<T> {
    pub fn peek(&self) -> Option<&[T]> {
        self.0.last().map(Vec::as_slice)
    }

    pub fn pop(&mut self) -> Option<Vec<T>> {
        self.0.pop()
    }

    /// Splits a rejected group into the suspects and the rest, which are tried first. If all or
    /// none are suspects, it splits the group in half.
    pub fn split(&mut self, group: Vec<T>, is_suspect: impl Fn(&T) -> bool) {
        let (mut later, mut first): (Vec<_>, Vec<_>) = group.into_iter().partition(is_suspect);
        if later.is_empty() || first.is_empty() {
            first.append(&mut later);
            later = first.split_off(first.len() / 2);
        }
        self.0.extend([later, first]);
    }
}
