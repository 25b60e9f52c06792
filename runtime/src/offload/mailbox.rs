//! The host's side of a [`Mailbox`].

use crate::memory::Region;
use std::sync::atomic::{AtomicU32, Ordering};
use strata_plan::Mailbox;

pub struct HostEnd {
    layout: Mailbox,
    region: Region,
}

impl HostEnd {
    /// `region` is the whole pinned buffer.
    pub fn new(layout: Mailbox, region: Region) -> Self {
        Self { layout, region }
    }

    fn address<T>(&self, offset: impl Into<u64>, count: usize) -> *mut T {
        let part = self.region.part(offset.into(), (count * size_of::<T>()) as u64);
        part.host_address().expect("the verifier keeps a mailbox pinned") as *mut T
    }

    fn words(&self, offset: u32, count: usize) -> &[AtomicU32] {
        // SAFETY: the words lie in a live arena and are aligned, and the host touches them only as atomics.
        unsafe { std::slice::from_raw_parts(self.address(offset, count), count) }
    }

    pub fn has_rung(&self) -> bool {
        self.words(Mailbox::DOORBELL, 1)[0].load(Ordering::Acquire) != 0
    }

    /// Copies the picks out, since the GPU may post the next request as soon as it has its orders.
    pub fn take_request(&self, experts: &mut [u32], weights: &mut [f32]) {
        for (expert, word) in experts.iter_mut().zip(self.words(Mailbox::EXPERTS, Mailbox::PICKS as usize)) {
            *expert = word.load(Ordering::Relaxed);
        }
        for (weight, word) in weights.iter_mut().zip(self.words(Mailbox::WEIGHTS, Mailbox::PICKS as usize)) {
            *weight = f32::from_bits(word.load(Ordering::Relaxed));
        }
        self.words(Mailbox::DOORBELL, 1)[0].store(0, Ordering::Relaxed);
    }

    pub fn give_orders(&self, orders: &[u32]) {
        for (word, &order) in self.words(Mailbox::ORDERS, orders.len()).iter().zip(orders) {
            word.store(order, Ordering::Release);
        }
    }

    /// Leaves a request in a peer's mailbox.
    ///
    /// # Safety
    /// The peer must be idle.
    pub unsafe fn ask_peer(&self, slots: &[u32], weights: &[f32], inputs: &[u16]) {
        // SAFETY: each part lies in a live arena and is aligned, and the caller vouches that it is the host's for now.
        unsafe {
            self.address::<u32>(Mailbox::ORDERS, slots.len()).copy_from(slots.as_ptr(), slots.len());
            self.address::<f32>(Mailbox::WEIGHTS, weights.len()).copy_from(weights.as_ptr(), weights.len());
            self.address::<u16>(Mailbox::INPUTS, inputs.len()).copy_from(inputs.as_ptr(), inputs.len());
            self.address::<f32>(self.layout.sums(), inputs.len()).write_bytes(0, inputs.len());
        }
    }

    /// # Safety
    /// As for [`Self::ask_peer`].
    pub unsafe fn add_sums_to(&self, sums: &mut [f32]) {
        // SAFETY: as above.
        let own: &[f32] =
            unsafe { std::slice::from_raw_parts(self.address(self.layout.sums(), sums.len()), sums.len()) };
        sums.iter_mut().zip(own).for_each(|(sum, own)| *sum += own);
    }

    /// Has `compute` turn the tokens' inputs into their sums, and hands those over.
    ///
    /// # Safety
    /// The last orders left a pick to the host, so that the GPU keeps away until the sums are handed over. If it gives
    /// up waiting, it may change the inputs meanwhile. They are only ever multiplied, and that run is then discarded.
    pub unsafe fn answer<E>(
        &self,
        tokens: u32,
        compute: impl FnOnce(&[u16], &mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let values = tokens as usize * self.layout.width as usize;
        // SAFETY: both lie in a live arena, apart and aligned, and the caller vouches that they are the host's for now.
        let (inputs, sums) = unsafe {
            (
                std::slice::from_raw_parts(self.address(Mailbox::INPUTS, values), values),
                std::slice::from_raw_parts_mut(self.address(self.layout.sums(), values), values),
            )
        };
        compute(inputs, sums)?;
        self.words(Mailbox::DONE, 1)[0].store(1, Ordering::Release);
        Ok(())
    }
}
