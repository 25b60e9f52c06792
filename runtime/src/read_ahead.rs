//! Has the disk read rows of the n-gram table before the operation that gathers them asks.

use crate::memory::Memory;
use std::thread::JoinHandle;
use strata_plan::Program;
use strata_plan::op::{NgramGather, Op};

/// For the last `count` of `tokens`, so that the disk works while their decode step is launched.
pub fn ask_for_step(program: &Program, memory: &Memory, tokens: &[u32], count: usize) {
    let mut operations = program.operations.iter().map(|operation| &operation.op);
    let Some(Op::NgramGather(op)) = operations.find(|op| matches!(op, Op::NgramGather(_))) else { return };
    let Some(table) = memory.buffer(op.table).host_address() else { return };
    strata_system::will_need(strata_cpu::table_rows(op, table, tokens, tokens.len() - count..tokens.len()));
}

/// Asks for the next chunk's rows while the present chunk is computed.
#[derive(Default)]
pub struct ReadAhead {
    tokens: Vec<u32>,
    thread: Option<JoinHandle<()>>,
}

impl ReadAhead {
    pub fn expect(&mut self, tokens: &[u32]) {
        self.tokens = tokens.to_vec();
    }

    /// Called once the present chunk has its own rows, so that it does not queue behind the next one's.
    pub fn start(&mut self, op: &NgramGather, memory: &Memory) {
        let Some(table) = memory.buffer(op.table).host_address().filter(|_| !self.tokens.is_empty()) else { return };
        if self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return;
        }
        let (op, tokens) = (op.clone(), std::mem::take(&mut self.tokens));
        // The OS makes the thread wait whenever the disk's queue is full. Without a thread, the chunk asks by itself.
        let ask = move || strata_system::will_need(strata_cpu::table_rows(&op, table, &tokens, 0..tokens.len()));
        self.thread = std::thread::Builder::new().name("read-ahead".into()).spawn(ask).ok();
    }
}
