//! Paged caches, over all programs: every write of one reaches its directory, and nothing else writes its pages.

use super::{Scope, Verdict, buffer};
use crate::op::{Attention, Op, Paging};
use crate::{Action, BufferId, Mode, Plan, ProgramKind, Role, Step};
use std::collections::HashMap;

/// For each cache that an operation names, its pool.
type Pools = HashMap<BufferId, Option<Paging>>;

pub(super) fn check(plan: &Plan) -> Verdict {
    let mut pools = Pools::new();
    for program in &plan.programs {
        for (index, operation) in program.operations.iter().enumerate() {
            let Op::Attention(op) = &operation.op else { continue };
            check_attention(Scope { plan, program }, index, op, &mut pools)
                .map_err(|error| error.within(format!("operation {index} of the {:?} program", program.kind)))?;
        }
    }
    let paged: Vec<_> = pools.into_iter().filter_map(|(cache, paging)| Some((cache, paging?))).collect();
    for program in &plan.programs {
        for (index, step) in program.steps.iter().enumerate() {
            let scope = Scope { plan, program };
            paged.iter().try_for_each(|&(cache, paging)| check_step(scope, step, cache, paging)).map_err(|error| {
                error.within(format!("{} of the {:?} program", scope.describe_step(index), program.kind))
            })?;
        }
    }
    Ok(())
}

fn check_attention(scope: Scope, index: usize, op: &Attention, pools: &mut Pools) -> Verdict {
    let (plan, name) = (scope.plan, &scope.plan.buffers[op.cache.index()].name);
    let pool = op.paging.map(|paging| Paging { staged: None, ..paging });
    require!(*pools.entry(op.cache).or_insert(pool) == pool, Stale, "another operation pages {name} differently");
    let Some(paging) = op.paging else { return Ok(()) };
    let block = op.indexer.as_ref().map_or(0, |indexer| u128::from(indexer.block));
    require!(block > 0, Operation, "it pages {name}, and has no indexer to select blocks");
    require!((1..=1 << 24).contains(&paging.pages), Operation, "it has {} pages", paging.pages);

    let (directory, pool) = (buffer(plan, paging.directory)?, buffer(plan, paging.pool)?);
    require!(directory.role == Role::Directory { of: op.cache }, Stale, "{} does not list {name}", directory.name);
    require!(pool.role == Role::Exchange, Stale, "{} does not last from run to run", pool.name);
    let (pages, blocks) = (u128::from(paging.pages), u128::from(plan.model.pool).div_ceil(block));
    let page_bytes = block * u128::from(op.entry_bytes());
    let cache = &plan.buffers[op.cache.index()];
    for (buffer, needed) in
        [(directory, 4 * (blocks + 2 * pages + 2)), (pool, pages * page_bytes), (cache, blocks * page_bytes)]
    {
        require!(needed <= buffer.bytes.into(), Bounds, "{} has {} bytes of {needed}", buffer.name, buffer.bytes);
    }

    let stages = scope.program.kind == ProgramKind::Prefill && op.queries.is_some();
    require!(paging.staged.is_some() == stages, Operation, "a chunk with queries stages {name}, and nothing else does");
    let Some(staged) = paging.staged else { return Ok(()) };
    let first = scope.program.steps.iter().find(|step| step.operation == Some(index as u32) && writes(step, staged));
    let copies = |step: &Step| match step.accesses[..] {
        [from, to] if step.action == Action::Copy => {
            from.buffer == op.cache && (from.offset, to.offset) == (0, 0) && from.extent.per_span > 0
        }
        _ => false,
    };
    require!(first.is_some_and(copies), Stale, "it does not begin by staging all of {name}");
    Ok(())
}

fn check_step(scope: Scope, step: &Step, cache: BufferId, paging: Paging) -> Verdict {
    let name = |buffer: BufferId| &scope.plan.buffers[buffer.index()].name;
    require!(
        !writes(step, cache) || writes(step, paging.directory),
        Stale,
        "it writes {} and not its directory",
        name(cache)
    );
    let operation = step.operation.map(|index| &scope.program.operations[index as usize].op);
    let own = matches!(operation, Some(Op::Attention(op)) if op.cache == cache);
    for buffer in [paging.pool, paging.directory] {
        require!(own || !writes(step, buffer), Stale, "it writes {}, which belongs to {}", name(buffer), name(cache));
    }
    Ok(())
}

fn writes(step: &Step, buffer: BufferId) -> bool {
    step.accesses.iter().any(|access| access.buffer == buffer && access.mode != Mode::Read)
}
