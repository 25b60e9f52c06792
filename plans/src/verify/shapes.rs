//! The sizes within one operation agree with each other, and none that divides another is 0.

use super::Verdict;
use crate::Plan;
use crate::op::*;

pub(super) fn check(plan: &Plan, op: &Op) -> Verdict {
    match op {
        Op::Embed(op) => {
            residual(op.output)?;
            takes("the embedding table", op.table.shape, op.output.width.into())
        }
        Op::Norm(Norm { input, .. }) | Op::KeepHidden(KeepHidden { input, .. }) => residual(*input),
        Op::Mix(op) => {
            residual(op.input)?;
            takes("the down matrix", op.down.shape, channels(op.input))?;
            maps("the up matrix", op.up.shape, op.down.shape.rows.into(), channels(op.input))?;
            let inject = |product: &Product| {
                maps("the inject matrix", product.matrix.shape, channels(op.input), op.input.streams.into())
            };
            op.inject.iter().try_for_each(inject)
        }
        Op::Project(op) => {
            require!(!op.products.is_empty(), Operation, "it has no products");
            let columns = op.products[0].matrix.shape.columns.into();
            op.products.iter().try_for_each(|product| takes("a matrix", product.matrix.shape, columns))
        }
        Op::ProjectAdd(ProjectAdd { matrix, update, .. }) => {
            residual(update.residual)?;
            maps("the matrix", matrix.shape, matrix.shape.columns.into(), update.residual.width.into())
        }
        Op::DeltaNet(op) => {
            positive(&[("head width", op.head_width), ("tap count", op.taps)])?;
            grouped("value heads", op.value_heads, op.key_heads)
        }
        Op::Attention(op) => attention(op),
        Op::FeedForward(op) => feed_forward(op),
        Op::NgramGather(op) => ngram_gather(op),
        Op::NgramAdd(op) => {
            residual(op.residual)?;
            positive(&[("tap count", op.taps), ("dilation", op.dilation)])
        }
        Op::Pick(op) => {
            residual(op.output)?;
            positive(&[("row count", op.rows)])
        }
        Op::Shortlist(op) => {
            let logits = plan.model.vocabulary;
            require!(
                op.vocabulary == logits,
                Operation,
                "it ranks {} logits, and the model has {logits}",
                op.vocabulary
            );
            Ok(())
        }
        Op::DraftInput(op) => {
            residual(op.output)?;
            let width = u64::from(op.output.width);
            takes("the embedding table", op.table.shape, width)?;
            maps("the matrix", op.matrix.shape, 2 * width, width)
        }
    }
}

fn attention(op: &Attention) -> Verdict {
    positive(&[("count of key heads", op.kv_heads), ("head width", op.head_width)])?;
    let (width, turned) = (op.head_width, op.rope.width);
    require!(
        op.format == KvFormat::F16 || width % 32 == 0,
        Operation,
        "quantised keys come in 32s, and a head has {width}"
    );
    let narrowest = op.indexer.as_ref().map_or(width, |indexer| indexer.width.min(width));
    require!(
        turned % 2 == 0 && turned <= narrowest,
        Operation,
        "it rotates {turned} components of {narrowest}, in pairs"
    );
    if let Some(indexer) = &op.indexer {
        positive(&[("indexer width", indexer.width), ("block length", indexer.block)])?;
    }
    let Some(queries) = &op.queries else { return Ok(()) };
    grouped("query heads", queries.heads, op.kv_heads)?;
    require!(
        queries.selection.is_some() == op.indexer.is_some(),
        Operation,
        "a selection and an indexer need each other"
    );
    let selection = |selection: &Selection| {
        positive(&[("count of indexer heads", selection.heads), ("count of kept blocks", selection.kept)])
    };
    queries.selection.iter().try_for_each(selection)
}

fn feed_forward(op: &FeedForward) -> Verdict {
    residual(op.update.residual)?;
    let width = op.update.residual.width.into();
    let network = |gate: Shape, up: Shape, down: Shape| {
        takes("the gate matrix", gate, width)?;
        maps("the up matrix", up, width, gate.rows.into())?;
        maps("the down matrix", down, gate.rows.into(), width)
    };
    require!(op.routed.is_some() || op.dense.is_some(), Operation, "it has neither experts nor a dense network");
    if let Some(Routed { router, used, gate, up, down, .. }) = &op.routed {
        takes("the router", router.shape, width)?;
        require!((1..=router.shape.rows).contains(used), Operation, "it uses {used} experts of {}", router.shape.rows);
        network(*gate, *up, *down)?;
    }
    let Some(dense) = &op.dense else { return Ok(()) };
    network(dense.gate.shape, dense.up.shape, dense.down.shape)?;
    dense.output_gate.iter().try_for_each(|gate| maps("the output gate", gate.shape, width, 1))
}

fn ngram_gather(op: &NgramGather) -> Verdict {
    let (width, block) = (op.row_width, op.format.block().0);
    require!(width > 0 && width % block == 0, Operation, "its rows have {width} values, in blocks of {block}");
    require!(!op.heads.is_empty(), Operation, "it has no heads");
    for &NgramHead { order, offset, size } in &op.heads {
        let orders = op.multipliers.len();
        require!(
            (1..=orders).contains(&(order as usize)),
            Operation,
            "a head has order {order}, with {orders} multipliers"
        );
        let inside = size > 0 && offset.checked_add(size).is_some_and(|end| end <= op.rows);
        require!(inside, Operation, "a head reads {size} rows from row {offset}, and the table has {}", op.rows);
    }
    Ok(())
}

fn channels(residual: Residual) -> u64 {
    u64::from(residual.streams) * u64::from(residual.width)
}

fn residual(residual: Residual) -> Verdict {
    positive(&[("count of streams", residual.streams), ("width", residual.width)])
}

fn positive(sizes: &[(&str, u32)]) -> Verdict {
    for (name, size) in sizes {
        require!(*size > 0, Operation, "its {name} is 0");
    }
    Ok(())
}

fn grouped(name: &str, heads: u32, key_heads: u32) -> Verdict {
    require!(
        heads > 0 && heads.is_multiple_of(key_heads),
        Operation,
        "{heads} {name} cannot share {key_heads} key heads"
    );
    Ok(())
}

fn takes(name: &str, shape: Shape, inputs: u64) -> Verdict {
    let Shape { format, rows, columns, .. } = shape;
    let block = format.block().0.max(32);
    require!(rows > 0 && columns > 0, Operation, "{name} has {rows} rows of {columns} columns");
    require!(
        columns % block == 0,
        Operation,
        "{name} has {columns} columns, and {format:?} needs a multiple of {block}"
    );
    require!(u64::from(columns) == inputs, Operation, "{name} has {columns} columns for {inputs} inputs");
    Ok(())
}

fn maps(name: &str, shape: Shape, inputs: u64, outputs: u64) -> Verdict {
    takes(name, shape, inputs)?;
    require!(u64::from(shape.rows) == outputs, Operation, "{name} has {} rows for {outputs} outputs", shape.rows);
    Ok(())
}
