//! The experts, key blocks and n-gram rows that each token gets, read out of the buffers as the steps run.

use crate::support::*;
use half::f16;
use strata_plan::op::{NgramGather, Op};
use strata_plan::{BufferId, Plan, ProgramKind, Role};

/// The manifest's name for an operation's choices, and the buffer that shows them.
fn choices_of(op: &Op, layer: Option<u32>) -> Option<(String, BufferId)> {
    match op {
        Op::FeedForward(op) => Some((format!("blk.{}.experts", layer?), op.routed.as_ref()?.chosen)),
        Op::Attention(op) => Some((format!("blk.{}.blocks", layer?), op.queries.as_ref()?.selection.as_ref()?.blocks)),
        Op::NgramGather(op) => Some(("ple_rows".into(), op.output)),
        _ => None,
    }
}

fn table_rows(plan: &Plan, op: &NgramGather, rows: &[i32]) -> Vec<f16> {
    let Role::Weight(contents) = &plan.buffers[op.table.index()].role else { panic!("the table is no weight") };
    let (shard, row_bytes) = (std::fs::read(SECOND_SHARD).unwrap(), op.format.row_bytes(op.row_width) as usize);
    let mut values = vec![0.0; rows.len() * op.row_width as usize];
    for (&row, values) in rows.iter().zip(values.chunks_mut(op.row_width as usize)) {
        let stored = &shard[contents.offset as usize + row as usize * row_bytes..][..row_bytes];
        strata_quant::decode_gguf(op.format, stored, values);
    }
    values.into_iter().map(f16::from_f32).collect()
}

fn check(options: &str) {
    let (mut executor, table) = (fixture(options).session().executor, expected("choices"));
    let plan = executor.plan.clone();
    for (kind, rows) in
        [(ProgramKind::Prefill, 0..284), (ProgramKind::Decode, 284..292), (ProgramKind::Decode, 292..300)]
    {
        let run = executor.set_tokens(kind, rows.start as u32, &TOKENS[rows.clone()]).unwrap();
        let (program, mut checked) = (&plan.programs[run.program()], 0);
        for (index, step) in program.steps.iter().enumerate() {
            executor.run_step(&run, index).unwrap();
            let Some(operation) = step.operation.map(|operation| &program.operations[operation as usize]) else {
                continue;
            };
            let Some((name, buffer)) = choices_of(&operation.op, operation.layer) else { continue };
            let writes = |step: &strata_plan::Step| {
                step.accesses.iter().any(|a| a.buffer == buffer && a.mode != strata_plan::Mode::Read)
            };
            if !writes(step)
                || program.steps[index + 1..].iter().any(|later| later.operation == step.operation && writes(later))
            {
                continue;
            }
            let columns = numbers(&MANIFEST["choice_columns"][&name]);
            let wanted = table.0[rows.clone()].iter().flat_map(|row| &row[columns[0] as usize..columns[1] as usize]);
            let wanted: Vec<i32> = wanted.map(|&choice| choice as i32).collect();
            let wanted: Vec<u8> = match &operation.op {
                Op::NgramGather(gather) => bytemuck::cast_slice(&table_rows(&plan, gather, &wanted)).to_vec(),
                _ => bytemuck::cast_slice(&wanted).to_vec(),
            };
            let mut found = vec![0u8; wanted.len()];
            executor.memory.read(executor.memory.buffer(buffer), &mut found).unwrap();
            let row_bytes = wanted.len() / rows.len();
            for (position, (found, wanted)) in rows.clone().zip(found.chunks(row_bytes).zip(wanted.chunks(row_bytes))) {
                // Only the last choice is clear of a tie, so two experts may change places.
                let sorted = |row: &[u8]| {
                    let mut words = row.as_chunks::<4>().0.to_vec();
                    words.sort_by_key(|word| name.ends_with("experts").then_some(*word));
                    words
                };
                assert_eq!(sorted(found), sorted(wanted), "{name} at position {position}");
            }
            checked += 1;
        }
        assert_eq!(checked, MANIFEST["choice_columns"].as_object().unwrap().len(), "{kind:?}");
    }
}

#[test]
fn on_the_cpu() {
    check(FLOAT);
}

#[test]
#[ignore = "slow"]
fn on_the_emulator() {
    check(AMPERE);
}
