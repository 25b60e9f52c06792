//! Brings the blocks that a decode step selects from a cache in pinned memory into the GPU's pool.

use super::lowering::Lowering;
use super::{Call, Unsupported};
use strata_plan::op::Attention;
use strata_plan::{BufferId, Extent};

/// Where a run's keys and values are to be read.
#[derive(Clone, Copy)]
pub struct Source {
    pub cache: BufferId,
    /// Each token's blocks, or with a pool its pages.
    pub list: Option<BufferId>,
    /// With its count of pages.
    pub pool: Option<(BufferId, u32)>,
}

pub fn declare(lowering: &mut Lowering, op: &Attention) {
    let Some((paging, indexer)) = op.paging.zip(op.indexer.as_ref()) else { return };
    let (blocks, pages) = (u64::from(lowering.pass.pool.div_ceil(indexer.block)), u64::from(paging.pages));
    lowering.declare(paging.directory, Extent::fixed(4 * (blocks + 2 * pages + 2)));
    lowering.declare(paging.pool, Extent::fixed(pages * u64::from(indexer.block) * u64::from(op.entry_bytes())));
    if let Some(staged) = paging.staged {
        lowering.declare(staged, Extent::per_span(op.entry_bytes(), 1));
    }
}

/// Adds the launches that go between selecting and attending, if the run needs any.
pub fn bring(lowering: &mut Lowering, op: &Attention, calls: &mut Vec<Call>) -> Result<Source, Unsupported> {
    let selection = op.queries.as_ref().and_then(|queries| queries.selection.as_ref());
    let whole = Source { cache: op.cache, list: selection.map(|selection| selection.blocks), pool: None };
    let (Some(paging), Some(selection), Some(indexer)) = (op.paging, selection, &op.indexer) else { return Ok(whole) };
    if let Some(cache) = paging.staged {
        return Ok(Source { cache, ..whole });
    }
    let (tokens, page_bytes) = (lowering.pass.capacity, indexer.block * op.entry_bytes());
    let requests = tokens * (selection.kept + 1);
    let list = lowering.scratch("page list", Extent::fixed(4 * u64::from(requests)));
    let fetches = lowering.scratch("pages to fetch", Extent::fixed(8 * u64::from(1 + requests)));
    let kernel = |name, file, threads| {
        lowering.kernel(name, file, threads).constant("BLOCK", indexer.block).constant("PAGES", paging.pages)
    };

    let table = lowering.tuning.table;
    let threads = requests.next_multiple_of(32).min(table.page_threads);
    let mut page = kernel("page_blocks", "attention/page", threads)
        .constant("TOKENS", tokens)
        .constant("KEPT", selection.kept)
        .constant("BLOCKS", lowering.pass.pool.div_ceil(indexer.block))
        .read("SELECTED", selection.blocks)
        .update("DIRECTORY", paging.directory)
        .write("LIST", list)
        .write("FETCHES", fetches)
        .shared("ROOM", 4 * (threads / 32 + 3))
        .call([1, 1, 1])?;
    page.traffic = Extent::per_token(16 * (selection.kept + 1));

    let most_fetches = requests.min(paging.pages);
    let blocks = (page_bytes.div_ceil(16) * most_fetches).div_ceil(table.fetch_threads);
    let mut fetch = kernel("fetch_pages", "attention/fetch", table.fetch_threads)
        .constant("PAGE_BYTES", page_bytes)
        .constant("MOST_FETCHES", most_fetches)
        .read("FETCHES", fetches)
        .read("CACHE", op.cache)
        .update("POOL", paging.pool)
        .call([blocks.min(table.fetch_blocks_per_sm * lowering.tuning.multiprocessors), 1, 1])?;
    fetch.traffic = Extent::fixed(page_bytes.into());
    // The incomplete block is copied whole too, so that a page equals the cache whatever position a later run has.
    let cache = fetch.accesses.iter_mut().filter(|access| access.buffer == op.cache);
    cache.for_each(|access| access.extent.fixed = (page_bytes - op.entry_bytes()).into());

    calls.extend([page, fetch]);
    Ok(Source { cache: op.cache, list: Some(list), pool: Some((paging.pool, paging.pages)) })
}
