//! Kernels and their launches, against the limits that every GPU from Volta on shares and those of the target.

use super::{Scope, Verdict, VerifyError};
use crate::abi::{Control, MAX_ARGUMENTS};
use crate::cubin;
use crate::{Access, Device, Kernel, Launch, Rule};

const GRID_LIMITS: [(char, u64); 3] = [('x', (1 << 31) - 1), ('y', 65_535), ('z', 65_535)];
const THREADS_PER_BLOCK: u32 = 1024;
const REGISTERS_PER_THREAD: u32 = 255;
const REGISTERS_PER_BLOCK: u32 = 65_536;
const LOCAL_BYTES_PER_THREAD: u32 = 512 << 10;
const FIRST_WITH_DEPENDENT_LAUNCH: u32 = 90;

pub(super) fn check_kernel(kernel: &Kernel, has_cubin: bool) -> Verdict {
    if has_cubin {
        check_image(kernel)?;
    }
    let (threads, registers, local) = (kernel.threads, kernel.resources.registers, kernel.resources.local_bytes);
    require!(
        (1..=THREADS_PER_BLOCK).contains(&threads) && threads % 32 == 0,
        Limit,
        "it has {threads} threads a block, and needs whole warps, up to {THREADS_PER_BLOCK} threads"
    );
    require!(
        registers <= REGISTERS_PER_THREAD,
        Limit,
        "it uses {registers} registers a thread, of {REGISTERS_PER_THREAD}"
    );
    // Registers are handed out eight a thread, from four files that each serve a quarter of the warps.
    let total = registers.next_multiple_of(8) * threads.next_multiple_of(4 * 32);
    require!(total <= REGISTERS_PER_BLOCK, Limit, "it uses {total} registers a block, of {REGISTERS_PER_BLOCK}");
    require!(
        local <= LOCAL_BYTES_PER_THREAD,
        Limit,
        "it uses {local} local bytes a thread, of {LOCAL_BYTES_PER_THREAD}"
    );
    Ok(())
}

fn check_image(kernel: &Kernel) -> Verdict {
    let read = cubin::arch(&kernel.image).and_then(|arch| Ok((arch, cubin::resources(&kernel.image, &kernel.name)?)));
    match read {
        Ok((arch, resources)) => {
            require!(arch == kernel.arch, Limit, "it claims sm_{}, and its cubin is for sm_{arch}", kernel.arch);
            require!(
                resources == kernel.resources,
                Limit,
                "it claims {:?}, and its cubin has {resources:?}",
                kernel.resources
            );
            Ok(())
        }
        Err(error) => Err(VerifyError { rule: Rule::Structure, message: error.to_string() }),
    }
}

pub(super) fn check_launch(scope: Scope, device: &Device, launch: &Launch, accesses: &[Access]) -> Verdict {
    let kernels = &scope.plan.kernels;
    require!(
        (launch.kernel as usize) < kernels.len(),
        Structure,
        "there is no kernel {}, only {}",
        launch.kernel,
        kernels.len()
    );
    let kernel @ Kernel { name, arch, .. } = &kernels[launch.kernel as usize];
    require!(
        *arch == device.cubin_arch,
        Limit,
        "kernel {name} is for sm_{arch}, and its GPU runs sm_{}",
        device.cubin_arch
    );
    let shared = kernel.shared_bytes();
    let limit = device.shared_bytes_per_block;
    require!(shared <= limit.into(), Limit, "kernel {name} uses {shared} shared bytes a block, of {limit}");
    require!(
        !launch.dependent || device.arch.min(device.cubin_arch) >= FIRST_WITH_DEPENDENT_LAUNCH,
        Order,
        "kernel {name} starts early, and before sm_{FIRST_WITH_DEPENDENT_LAUNCH} it cannot wait for the one ahead"
    );

    for (count, (axis, limit)) in launch.grid.into_iter().zip(GRID_LIMITS) {
        require!(count.divisor > 0, Structure, "its grid's {axis} has a divisor of 0");
        require!(count.per_token == 0 || !scope.program.kind.is_graph(), Limit, "its grid's {axis} varies in a graph");
        let (least, most) = (count.at(1), count.at(scope.program.capacity));
        require!(
            least >= 1 && most <= limit,
            Limit,
            "its grid's {axis} is {least} to {most}, and must be 1 to {limit}"
        );
    }
    let traffic = launch.traffic;
    require!(traffic.span > 0 && traffic.fixed < 1 << 62, Structure, "its traffic, {traffic:?}, is out of range");

    require!(accesses.len() <= MAX_ARGUMENTS, Limit, "it has {} arguments, of {MAX_ARGUMENTS}", accesses.len());
    let (alignment, bytes) = (size_of::<Control>() as u64, scope.plan.abi.control_bytes(scope.program.capacity));
    require!(
        accesses.first().is_some_and(|first| first.extent.fixed >= bytes && first.offset % alignment == 0),
        Structure,
        "its first argument is not a control record with its rows"
    );
    Ok(())
}
