//! Lets workers that finish in any order write in the order of their pieces.
//!
//! NTFS fills the gap before a write past the written end with zeros, which would write much of a file twice.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

#[derive(Default)]
pub struct Turns {
    next: Mutex<usize>,
    passed: Condvar,
}

/// Passes to the next when it is dropped, so a worker that fails holds up no other.
pub struct Turn<'a> {
    turns: &'a Turns,
    index: usize,
}

impl Turns {
    /// Each lower index must be taken too, by a thread that is running.
    pub fn take(&self, index: usize) -> Turn<'_> {
        Turn { turns: self, index }
    }
}

impl Turn<'_> {
    pub fn wait_then<T>(self, work: impl FnOnce() -> T) -> T {
        drop(self.wait());
        work()
    }

    fn wait(&self) -> MutexGuard<'_, usize> {
        let next = self.turns.next.lock().unwrap_or_else(PoisonError::into_inner);
        self.turns.passed.wait_while(next, |next| *next != self.index).unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.wait() += 1;
        self.turns.passed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_done_in_order_even_if_some_is_given_up() {
        let (turns, done) = (&Turns::default(), &Mutex::new(Vec::new()));
        std::thread::scope(|scope| {
            for index in (0..8).rev() {
                scope.spawn(move || {
                    let turn = turns.take(index);
                    if index % 3 != 1 {
                        turn.wait_then(|| done.lock().unwrap().push(index));
                    }
                });
            }
        });
        assert_eq!(*done.lock().unwrap(), [0, 2, 3, 5, 6]);
    }
}
