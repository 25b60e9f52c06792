//! NVRTC's C interface, bound from a chosen path.

use crate::Assembler;
use libloading::Library;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt;
use std::path::Path;
use strata_cuda::{HEADERS, KernelSource};
use strata_plan::Resources;

pub const UNLOADABLE: &str = "cannot be loaded";
const OPTIONS: [&str; 2] = ["--std=c++20", "-default-device"];

type Program = *mut c_void;
type Strings = *const *const c_char;

/// Major, minor and build number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Version(pub u32, pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// The pair of calls that fetch one product of a compilation.
struct Getter {
    size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    bytes: unsafe extern "C" fn(Program, *mut u8) -> c_int,
}

pub struct Nvrtc {
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    log: Getter,
    ptx: Getter,
    cubin: Getter,
    version: Version,
    /// These keep the functions above valid.
    _libraries: Vec<Library>,
}

impl Nvrtc {
    pub fn load(path: &Path) -> Result<Self, String> {
        // SAFETY: the file is one that the user installed or named as NVRTC, whose initialisers ask nothing of us.
        let open = |path: &Path| unsafe { Library::new(path.as_os_str()) };
        let library = open(path).map_err(|error| {
            format!(
                "{UNLOADABLE}: {}",
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
            )
        })?;
        // NVRTC opens its built-ins by name, which outside the library path finds only what is loaded already.
        let builtins = path.parent().into_iter().flat_map(|folder| {
            super::locate::children(folder, if cfg!(windows) { "nvrtc-builtins64_" } else { "libnvrtc-builtins.so." })
        });
        let builtins: Vec<Library> = builtins.filter_map(|path| open(&path).ok()).collect();
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: the type of the field that takes it is this function's signature in nvrtc.h.
                *unsafe { library.get($name) }.map_err(|_| format!("is no NVRTC 12.9 or 13.x: it has no {}", $name))?
            };
        }
        let mut nvrtc = Self {
            create: function!("nvrtcCreateProgram"),
            compile: function!("nvrtcCompileProgram"),
            destroy: function!("nvrtcDestroyProgram"),
            describe: function!("nvrtcGetErrorString"),
            log: Getter { size: function!("nvrtcGetProgramLogSize"), bytes: function!("nvrtcGetProgramLog") },
            ptx: Getter { size: function!("nvrtcGetPTXSize"), bytes: function!("nvrtcGetPTX") },
            cubin: Getter { size: function!("nvrtcGetCUBINSize"), bytes: function!("nvrtcGetCUBIN") },
            version: Version(0, 0, 0),
            _libraries: [library].into_iter().chain(builtins).collect(),
        };
        // Only the comment that opens its PTX gives the build number. This also shows that the library works.
        let ptx = nvrtc.run("version", "", &["--gpu-architecture=compute_80"], &nvrtc.ptx)?;
        nvrtc.version = version_in(&String::from_utf8_lossy(&ptx)).ok_or("does not state its version")?;
        Ok(nvrtc)
    }

    pub fn version(&self) -> Version {
        self.version
    }

    fn run(&self, name: &str, source: &str, options: &[&str], product: &Getter) -> Result<Vec<u8>, String> {
        let file = CStrings::new([format!("{name}.cu").as_str(), source])?;
        let names = CStrings::new(HEADERS.iter().map(|header| header.0))?;
        let headers = CStrings::new(HEADERS.iter().map(|header| header.1))?;
        let options = CStrings::new(options.iter().copied())?;
        let mut program: Program = std::ptr::null_mut();
        // SAFETY: every string ends in a zero and outlives the program, each count is its array's length, and the
        // program is used only between its creation and its destruction, by this thread alone.
        unsafe {
            let (name, source) = (file.pointers[0], file.pointers[1]);
            self.check((self.create)(&mut program, source, name, names.count(), headers.array(), names.array()))?;
            let result = match self.check((self.compile)(program, options.count(), options.array())) {
                Ok(()) => self.fetch(program, product),
                Err(status) => {
                    let log = self.fetch(program, &self.log).unwrap_or_default();
                    Err(format!("{status}\n{}", String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])))
                }
            };
            (self.destroy)(&mut program);
            result
        }
    }

    /// # Safety
    /// `program` is alive.
    unsafe fn fetch(&self, program: Program, getter: &Getter) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the caller's promise.
        self.check(unsafe { (getter.size)(program, &mut size) })?;
        let mut bytes = vec![0; size];
        // SAFETY: the same, and `bytes` has the size that NVRTC asked for.
        self.check(unsafe { (getter.bytes)(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }

    fn check(&self, status: c_int) -> Result<(), String> {
        // SAFETY: NVRTC returns a static string for any status.
        let describe = || unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy().into_owned();
        if status == 0 { Ok(()) } else { Err(describe()) }
    }
}

impl Assembler for Nvrtc {
    fn identity(&self) -> String {
        format!("NVRTC {} {}", self.version, OPTIONS.join(" "))
    }

    fn nvrtc_version(&self) -> Option<(u32, u32)> {
        Some((self.version.0, self.version.1))
    }

    fn assemble(&self, kernel: &KernelSource, arch: u32) -> Result<(Vec<u8>, Resources), String> {
        // Only `sm_90a` has wgmma. Its cubins run on that architecture alone, as all of a plan's do.
        let target = format!("--gpu-architecture=sm_{arch}{}", if arch == 90 { "a" } else { "" });
        let image = self.run(kernel.name, &kernel.source, &[&OPTIONS[..], &[&target]].concat(), &self.cubin)?;
        let resources = strata_plan::cubin::resources(&image, kernel.name).map_err(|error| error.to_string())?;
        Ok((image, resources))
    }
}

/// From `// Cuda compilation tools, release 12.9, V12.9.86`.
fn version_in(ptx: &str) -> Option<Version> {
    let mut numbers = ptx.split_once(", V")?.1.lines().next()?.trim().split('.').map(|number| number.parse().ok());
    Some(Version(numbers.next()??, numbers.next()??, numbers.next()??))
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let owners: Vec<_> =
            texts.into_iter().map(CString::new).collect::<Result<_, _>>().map_err(|error| error.to_string())?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn array(&self) -> Strings {
        self.pointers.as_ptr()
    }
}
