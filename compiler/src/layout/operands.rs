//! The buffers that an operation names, so that they can be replaced by another GPU's.

use strata_plan::BufferId;
use strata_plan::op::*;

pub(super) fn operands(op: &mut Op) -> Vec<&mut BufferId> {
    let mut list = Vec::new();
    match op {
        Op::Embed(op) => list.extend([&mut op.history, &mut op.table.buffer, &mut op.output.buffer]),
        Op::Norm(op) => list.extend([&mut op.input.buffer, &mut op.gain, &mut op.output]),
        Op::Mix(op) => {
            list.extend([&mut op.input.buffer, &mut op.gain, &mut op.down.buffer, &mut op.up.buffer, &mut op.output]);
            list.extend(op.inject.iter_mut().flat_map(product));
        }
        Op::Project(op) => list.extend(op.products.iter_mut().flat_map(product).chain([&mut op.input])),
        Op::ProjectAdd(op) => list.extend(update(&mut op.update).chain([&mut op.input, &mut op.matrix.buffer])),
        Op::DeltaNet(op) => {
            list.extend([&mut op.mixed, &mut op.gate, &mut op.alpha, &mut op.beta, &mut op.output]);
            list.extend([&mut op.convolution, &mut op.decay_rate, &mut op.decay_bias, &mut op.gain]);
            list.extend([&mut op.recent, &mut op.state, &mut op.journal]);
        }
        Op::Attention(op) => {
            list.extend([&mut op.keys, &mut op.values, &mut op.cache]);
            list.extend(op.key_gain.iter_mut().chain(&mut op.rope.factors));
            if let Some(Indexer { raw_keys, gain, recent, block_keys, .. }) = &mut op.indexer {
                list.extend([raw_keys, gain, recent, block_keys]);
            }
            if let Some(Queries { input, gain, selection, output, .. }) = &mut op.queries {
                list.extend([input, output].into_iter().chain(gain));
                if let Some(Selection { queries, gain, blocks, .. }) = selection {
                    list.extend([queries, gain, blocks]);
                }
            }
        }
        Op::FeedForward(op) => {
            list.extend(update(&mut op.update).chain([&mut op.input]));
            if let Some(Routed { router, experts, chosen, .. }) = &mut op.routed {
                list.extend([&mut router.buffer, experts, chosen]);
            }
            if let Some(Dense { gate, up, down, output_gate }) = &mut op.dense {
                list.extend([gate, up, down].into_iter().chain(output_gate).map(|matrix| &mut matrix.buffer));
            }
        }
        Op::NgramGather(op) => {
            list.extend([&mut op.history, &mut op.table, &mut op.output].into_iter().chain(&mut op.table_scale));
        }
        Op::NgramAdd(op) => {
            list.extend([&mut op.residual.buffer, &mut op.keys, &mut op.value, &mut op.recent]);
            list.extend([&mut op.key_gain, &mut op.query_gain, &mut op.convolution_gain, &mut op.convolution]);
        }
        Op::Pick(op) => list.extend([&mut op.input, &mut op.output.buffer]),
        Op::Shortlist(op) => list.extend([&mut op.logits, &mut op.output]),
        Op::DraftInput(op) => {
            list.extend([&mut op.history, &mut op.table.buffer, &mut op.embedding_gain, &mut op.hidden_gain]);
            list.extend([&mut op.recent, &mut op.matrix.buffer, &mut op.output.buffer]);
            list.extend(&mut op.hidden);
        }
        Op::KeepHidden(op) => list.extend([&mut op.input.buffer, &mut op.recent]),
    }
    list
}

fn product(product: &mut Product) -> [&mut BufferId; 2] {
    [&mut product.matrix.buffer, &mut product.output]
}

fn update(update: &mut Update) -> impl Iterator<Item = &mut BufferId> {
    update.weights.iter_mut().chain([&mut update.residual.buffer])
}
