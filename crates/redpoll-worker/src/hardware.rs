//! What this machine has. No driver is loaded to find out.

use std::fs;

use redpoll_tensor::Device;

/// The cores that this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The bytes of memory, or the container's limit if that is less; 0 if the system doesn't say.
pub fn memory() -> u64 {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let table = read("/proc/meminfo");
    let total = table.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"));
    let total = total.and_then(|kib| kib.trim().parse::<u64>().ok()).unwrap_or(0) << 10;
    read("/sys/fs/cgroup/memory.max").trim().parse().map_or(total, |limit: u64| limit.min(total))
}

/// The names of the processor, of the GPUs that can be seen, and of the `declared` devices.
pub fn devices(declared: impl IntoIterator<Item = Device>) -> Vec<String> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
    let nvidia = entries("/dev").filter(|entry| {
        let name = entry.file_name();
        name.to_str().and_then(|name| name.strip_prefix("nvidia")?.parse::<u16>().ok()).is_some()
    });
    // Processors are nodes too, with the id 0.
    let amd = entries("/sys/class/kfd/kfd/topology/nodes").filter(|node| {
        fs::read_to_string(node.path().join("gpu_id")).is_ok_and(|id| id.trim() != "0")
    });
    let counts = [
        ("cuda", visible(nvidia.count(), "CUDA_VISIBLE_DEVICES")),
        ("rocm", visible(amd.count(), "HIP_VISIBLE_DEVICES")),
        ("metal", usize::from(cfg!(target_os = "macos"))),
    ];
    let found = counts.into_iter().flat_map(|(kind, count)| {
        (0..count).filter_map(move |index| format!("{kind}:{index}").parse().ok())
    });
    let all: std::collections::BTreeSet<_> = found.chain(declared).chain([Device::CPU]).collect();
    all.iter().map(Device::to_string).collect()
}

/// How many of `count` GPUs the list in `variable` leaves. It ends at an entry such as -1.
fn visible(count: usize, variable: &str) -> usize {
    let is_listed = |entry: &&str| !entry.trim().is_empty() && !entry.trim().starts_with('-');
    std::env::var(variable)
        .map_or(count, |list| list.split(',').take_while(is_listed).count().min(count))
}
