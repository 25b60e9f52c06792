//! The paged cache gives the bits of a resident one, and no page is ever stale.

use crate::support::*;
use std::collections::BTreeMap;
use strata_generate::Model;
use strata_plan::op::{Attention, Op};
use strata_plan::{Action, BufferId, Mode, Plan, ProgramKind, Role, Rule};
use strata_run::Session;

/// It ends inside a block.
const CONTEXT: u32 = 203;
const CHUNK: u32 = 40;

/// Two attention layers and a draft block, in which a token attends to 4 blocks of 4 and its tail.
fn small(options: &str) -> Built {
    let sizes = "--layers 2 --attention-interval 1 --width 128 --streams 2 --rank 32 --heads 4 --kv-heads 2 \
                 --head-width 64 --attended 16 --experts 4 --used 4 --ffn 32 --draft draft.gguf";
    let model = random_model("qwen4exp", sizes);
    let draft = model.with_file_name("draft.gguf");
    let common = format!("--draft {} --ctx {CONTEXT} --chunk {CHUNK} --conversations 4MiB", draft.display());
    Built::new(model, &format!("{common} {options}"))
}

fn paged_attentions(plan: &Plan) -> BTreeMap<BufferId, &Attention> {
    let operations = plan.programs.iter().flat_map(|program| &program.operations);
    let paged = operations.filter_map(|operation| match &operation.op {
        Op::Attention(op) if op.paging.is_some() => Some((op.cache, op)),
        _ => None,
    });
    paged.collect()
}

/// The page of each listed block of each cache. Every one of them must equal its block.
fn listed_pages(session: &Session) -> BTreeMap<(BufferId, usize), usize> {
    let (memory, mut listed) = (&session.executor.memory, BTreeMap::new());
    let read = |buffer| {
        let mut words = vec![0u32; memory.buffer(buffer).bytes() as usize / 4];
        memory.read(memory.buffer(buffer), &mut words).unwrap();
        words
    };
    for (id, op) in paged_attentions(&session.executor.plan) {
        let (paging, block) = (op.paging.unwrap(), op.indexer.as_ref().unwrap().block);
        let (cache, pool, words) = (read(id), read(paging.pool), (block * op.entry_bytes() / 4) as usize);
        for (block, &entry) in read(paging.directory)[..CONTEXT.div_ceil(block) as usize].iter().enumerate() {
            if let Some(page) = (entry as usize).checked_sub(1) {
                assert!(pool[page * words..][..words] == cache[block * words..][..words], "block {block} is stale");
                listed.insert((id, block), page);
            }
        }
    }
    listed
}

/// A plan with its whole cache on the GPU and a paged one, which are told the same and must give the same bits.
struct Twins {
    sessions: [Session; 2],
    random: Rng,
}

impl Twins {
    /// They have read 60 tokens, and have pages of most of them.
    fn new(options: &str, resident: u32) -> Self {
        let sessions = [CONTEXT, resident].map(|n| small(&format!("{options} --kv-resident {n}")).session());
        assert_eq!(sessions.each_ref().map(|session| paged_attentions(&session.executor.plan).len()), [0, 3]);
        let mut twins = Self { sessions, random: Rng::with_seed(u64::from(resident)) };
        twins.chunk(37);
        twins.window(8, 8);
        twins.draft(0);
        twins.window(8, 8);
        twins.window(7, 7);
        assert!(!twins.pages().is_empty());
        twins
    }

    fn pages(&self) -> BTreeMap<(BufferId, usize), usize> {
        listed_pages(&self.sessions[1])
    }

    fn tokens(&mut self, count: u32) -> Vec<u32> {
        (0..count).map(|_| self.random.u32(..1003)).collect()
    }

    fn both(&mut self, rows: u32, action: impl Fn(&mut Session)) {
        let [whole, paged] = self.sessions.each_mut().map(|session| {
            action(session);
            let mut logits = vec![0.0; rows as usize * 1003];
            session.executor.logits(0, &mut logits).unwrap();
            logits
        });
        assert!(whole == paged, "the logits differ before position {}", self.sessions[0].position(0));
        self.pages();
    }

    /// Several chunks follow each other with no wait between them.
    fn chunk(&mut self, count: u32) {
        let tokens = self.tokens(count);
        self.both(1, |session| {
            tokens.chunks(CHUNK as usize).for_each(|chunk| session.chunk(chunk).unwrap());
            session.head((count - 1) % CHUNK, 1, 1).unwrap();
        });
    }

    fn window(&mut self, count: u32, kept: u32) {
        let tokens = self.tokens(count);
        self.both(count, |session| session.decode_one(0, &tokens).map(|()| session.keep(0, kept)).unwrap());
    }

    fn draft(&mut self, ahead: u32) {
        let token = self.tokens(1)[0];
        self.both(1, |session| session.draft(0, token, ahead).unwrap());
    }

    /// Only the state and the records matter to attention, so any tokens will do for the history.
    fn resume(&mut self, position: usize) {
        self.both(0, |session| session.resume(0, &vec![1; position], 0).unwrap());
    }
}

/// With room for nearly every block, so that no eviction can hide a stale page.
fn roomy() -> Twins {
    Twins::new(&format!("{AMPERE} --kv int8"), 200)
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_window_that_is_taken_back_leaves_no_stale_page() {
    let mut twins = roomy();
    for (count, kept) in [(8, 0), (8, 1), (1, 1), (4, 2), (1, 0), (8, 3), (3, 3)] {
        twins.window(count, kept);
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_draft_leaves_no_stale_page() {
    let mut twins = roomy();
    for count in [6, 1, 3] {
        (0..6).for_each(|ahead| twins.draft(ahead));
        twins.window(count, count);
    }
    twins.draft(0);
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_chunk_leaves_no_stale_page() {
    let mut twins = roomy();
    twins.window(8, 1);
    (0..3).for_each(|ahead| twins.draft(ahead));
    twins.chunk(21);
    twins.draft(0);
    twins.window(8, 8);
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_reset_leaves_no_stale_page() {
    let mut twins = roomy();
    twins.both(0, |session| session.reset(0).unwrap());
    twins.window(5, 5);
    twins.chunk(40);
    twins.draft(0);
    twins.window(8, 8);
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_snapshot_and_a_parked_conversation_find_no_stale_page() {
    let mut twins = roomy();
    let records_at = twins.sessions[0].capacities().state_bytes.next_multiple_of(256);
    twins.both(0, |session| session.save_state(0, 0).and_then(|()| session.save_kv(0..60, records_at)).unwrap());
    (0..2).for_each(|_| twins.window(7, 7));
    twins.resume(60);
    (0..2).for_each(|_| twins.window(5, 5));

    twins.both(0, |session| session.reset(0).unwrap());
    twins.chunk(40);
    twins.window(8, 8);
    twins.both(0, |session| session.load_kv(0..60, records_at).unwrap());
    twins.resume(60);
    twins.draft(0);
    twins.window(8, 8);
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_page_is_fetched_once_while_there_is_room() {
    let mut twins = roomy();
    let before = twins.pages();
    twins.window(8, 8);
    let after = twins.pages();
    // The draft block's own pages go when the trunk's tokens replace its guesses.
    assert!(before.iter().all(|(block, page)| block.1 >= 13 || after.get(block) == Some(page)), "{before:?} {after:?}");
}

/// 12 pages hold what two tokens select, so pages are evicted, and wide windows read the rest across the bus.
#[test]
#[ignore = "slow, and needs numpy"]
fn a_small_pool_changes_no_bit_to_the_end_of_the_context() {
    let mut twins = Twins::new(&format!("{AMPERE} --kv q4"), 48);
    while let left @ 1.. = CONTEXT - twins.sessions[0].position(0) {
        let count = left.min(1 + twins.random.u32(..8));
        let kept = count - twins.random.u32(..2);
        match twins.random.usize(..6) {
            0 => twins.chunk(count),
            1 => twins.draft(0),
            _ => twins.window(count, kept),
        }
    }
}

/// Each GPU pages and stages its own layers, while the pipeline has the two at work on different chunks.
#[test]
#[ignore = "slow, and needs numpy"]
fn a_layer_split_pages_on_both_gpus() {
    let mut twins = Twins::new(&format!("{PAIR} --split layers --kv int8"), 48);
    let plan = twins.sessions[1].executor.plan.clone();
    let home = |op: &&Attention| plan.arenas[plan.buffers[op.paging.unwrap().pool.index()].arena as usize].place;
    let homes: Vec<_> = paged_attentions(&plan).values().map(home).collect();
    assert!(homes.iter().any(|&home| home != homes[0]), "{homes:?}");

    twins.window(8, 1);
    twins.chunk(2 * CHUNK + 11);
    twins.draft(0);
    for (count, kept) in [(8, 3), (1, 1), (4, 4)] {
        twins.window(count, kept);
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_spoilt_directory_is_a_named_fault() {
    let [_, mut session] = roomy().sessions;
    let executor = &session.executor;
    let directory = paged_attentions(&executor.plan).values().next().unwrap().paging.unwrap().directory;
    executor.memory.write(executor.memory.buffer(directory), 0, &[1000u32; 15]).unwrap();
    let message = session.decode_one(0, &[1]).unwrap_err().to_string();
    assert!(["page_blocks", "directory", "999"].iter().all(|word| message.contains(word)), "{message}");
}

#[test]
#[ignore = "slow, and needs numpy"]
fn q4_on_the_emulator_agrees_with_the_cpu() {
    let built = small(&format!("{AMPERE} --kv q4 --kv-resident 48"));
    run(built.runtime().args(["--self-test", "--tokens", "40"])).succeeded();
}

#[test]
fn the_verifier_refuses_whatever_could_leave_a_stale_page() {
    let plan = paged_plan(256);
    let caches: Vec<Attention> = paged_attentions(&plan).into_values().cloned().collect();
    let (cache, paging) = (caches[0].cache, caches[0].paging.unwrap());
    let chunk = plan.programs.iter().position(|program| program.kind == ProgramKind::Prefill).unwrap();
    let repage = |plan: &mut Plan, change: &dyn Fn(&mut Attention)| {
        for operation in &mut plan.programs[chunk].operations {
            match &mut operation.op {
                Op::Attention(op) if op.cache == cache => change(op),
                _ => {}
            }
        }
    };

    assert_refused(&plan, Rule::Stale, "does not list", |plan| {
        plan.buffers[paging.directory.index()].role = Role::Exchange
    });
    assert_refused(&plan, Rule::Stale, "differently", |plan| repage(plan, &|op| op.paging = None));
    assert_refused(&plan, Rule::Stale, "differently", |plan| {
        repage(plan, &|op| op.paging.as_mut().unwrap().pages -= 1)
    });
    assert_refused(&plan, Rule::Stale, "and not its directory", |plan| {
        let accesses = plan.programs[chunk].steps.iter_mut().flat_map(|step| &mut step.accesses);
        accesses.filter(|access| access.buffer == paging.directory).for_each(|access| access.mode = Mode::Read);
    });
    assert_refused(&plan, Rule::Stale, "which belongs to", |plan| {
        let accesses = plan.programs[0].steps.iter_mut().flat_map(|step| &mut step.accesses);
        let other = caches[1].paging.unwrap().pool;
        accesses.filter(|access| access.buffer == other).for_each(|access| access.buffer = paging.pool);
    });
    assert_refused(&plan, Rule::Stale, "staging", |plan| {
        let mut steps = plan.programs[chunk].steps.iter_mut();
        let copy = steps.find(|step| step.action == Action::Copy && step.accesses[0].buffer == cache).unwrap();
        copy.accesses[0].buffer = caches[1].cache;
    });
    assert_refused(&plan, Rule::Bounds, "directory", |plan| plan.buffers[paging.directory.index()].bytes -= 4);
}
