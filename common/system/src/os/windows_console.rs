//! The console's input. A paste reaches a program as key presses, with nothing to mark its start or end.

use std::io::stdin;
use std::os::windows::io::AsRawHandle;
use std::time::Duration;
use windows_sys::Win32::System::Console::{INPUT_RECORD, KEY_EVENT, PeekConsoleInputW};

/// A long paste comes in pieces. No typist presses the next key this soon.
const GAP: Duration = Duration::from_millis(15);

/// Whether more text follows the key that has just been read at once.
pub fn is_pasting() -> bool {
    has_text() || {
        std::thread::sleep(GAP);
        has_text()
    }
}

fn has_text() -> bool {
    let (mut records, mut count) = ([INPUT_RECORD::default(); 32], 0);
    // SAFETY: the call is given the array's length, and fails if the handle is not a console's.
    let peeked =
        unsafe { PeekConsoleInputW(stdin().as_raw_handle(), records.as_mut_ptr(), records.len() as u32, &mut count) };
    let mut keys = records[..count as usize].iter().filter(|record| u32::from(record.EventType) == KEY_EVENT);
    // SAFETY: the type says which member of the union is there.
    peeked != 0 && keys.any(|key| unsafe { key.Event.KeyEvent.bKeyDown } != 0)
}
