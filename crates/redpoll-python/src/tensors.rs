//! The arrays of NumPy, PyTorch and JAX, borrowed on the way in and handed over on the way out.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr;

use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFloat, PyString, PyTuple, PyType};
use redpoll::{DType, Data, Spec, Tensor};
use redpoll_tensor::Home;

use crate::errors::Raise;

/// Below this many bytes, a copy is quicker than handing a buffer over.
const SMALL: usize = 16 << 10;

/// The elements of a Python object, and a reference that keeps the object alive.
struct Borrowed {
    _owner: Py<PyAny>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the caller of `borrow` guarantees the range, for as long as the owner lives. As
        // with NumPy's own functions, no other thread may resize or write the owner during a call.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

/// # Safety
/// Unless `address` is 0, `owner` must hold the bytes of `spec` there.
unsafe fn borrow(owner: &Bound<'_, PyAny>, spec: Spec, address: usize) -> PyResult<Tensor> {
    let data = match (spec.bytes(), address) {
        (0, _) => Vec::new().into(),
        (_, 0) => return Err(PyTypeError::new_err("a tensor without data")),
        (len, _) => Data::from_owner(Borrowed { _owner: owner.clone().unbind(), address, len }),
    };
    Tensor::from_data(spec, data).map_err(Raise::raise)
}

/// Reads the tensors of one value.
#[derive(Default)]
pub(crate) struct TensorReader {
    /// The copies of tensors on a GPU, by their `memory_key`, so that tied tensors share one copy.
    /// Each original is kept alive, so that no later tensor can get its address.
    copies: HashMap<String, (Tensor, Py<PyAny>)>,
}

impl TensorReader {
    /// The tensor that `object` is, if it is one, and its layout if it is sparse. For an
    /// unsupported tensor, the `TypeError` holds a noun phrase that the caller puts in a sentence.
    pub(crate) fn read(
        &mut self,
        object: &Bound<'_, PyAny>,
    ) -> PyResult<Option<(Tensor, Option<String>)>> {
        static SCALAR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        let tensor = if let Ok(array) = object.cast::<PyUntypedArray>() {
            from_array(array, Home::NumPy)?
        } else if object.is_exact_instance_of::<PyFloat>() {
            return Ok(None);
        } else if object.get_type().is_subclass(SCALAR.import(py, "numpy", "generic")?)? {
            from_array(&plain_array(object, None)?, Home::NumPyScalar)?
        } else if let Some(torch) = TorchTypes::loaded(py)?
            && object.is_instance(torch.tensor.bind(py))?
        {
            return match torch.is_plain(object)? {
                true => Ok(Some((torch.borrow(object, None)?, None))),
                false => self.copy(torch, object).map(Some),
            };
        } else if let Some(jax) = loaded_module(intern!(py, "jax"))?
            && let Some(class) = jax.getattr_opt(intern!(py, "Array"))?
            && object.is_instance(&class)?
        {
            static PLAIN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            from_array(
                PLAIN.import(py, "redpoll._jax", "plain")?.call1((object,))?.cast()?,
                Home::Jax,
            )?
        } else {
            return Ok(None);
        };
        Ok(Some((tensor, None)))
    }

    /// Reads a tensor of PyTorch's whose elements can't be borrowed as they are.
    fn copy(
        &mut self,
        torch: &TorchTypes,
        tensor: &Bound<'_, PyAny>,
    ) -> PyResult<(Tensor, Option<String>)> {
        let helpers = tensor.py().import("redpoll._torch")?;
        let key: Option<String> = helpers.call_method1("memory_key", (tensor,))?.extract()?;
        if let Some((copy, _)) = key.as_ref().and_then(|key| self.copies.get(key)) {
            return Ok((copy.clone(), None));
        }
        let (plain, device, sparse): (Bound<'_, PyAny>, Option<String>, _) =
            helpers.call_method1("plain", (tensor,))?.extract()?;
        if !torch.is_plain(&plain)? {
            let class = tensor.get_type().name()?;
            return Err(PyTypeError::new_err(format!("a {class}, which is no plain tensor")));
        }
        let copy = torch.borrow(&plain, device)?;
        self.copies.extend(key.map(|key| (key, (copy.clone(), tensor.clone().unbind()))));
        Ok((copy, sparse))
    }
}

/// The module called `name`, if the user has imported it.
fn loaded_module<'py>(name: &Bound<'py, PyString>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    Ok(MODULES.import(name.py(), "sys", "modules")?.get_item(name)?.filter(|it| !it.is_none()))
}

/// `object` as a C-contiguous array. With `like`, it gets that dtype in native byte order.
fn plain_array<'py>(
    object: &Bound<'py, PyAny>,
    like: Option<&Spec>,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let dtype = like.map(|spec| descriptor(py, spec)).transpose()?;
    Ok(AS_ARRAY.import(py, "numpy", "asarray")?.call1((object, dtype, "C"))?.cast_into()?)
}

/// Whether NumPy has `dtype` only through `ml_dtypes`.
fn is_of_ml_dtypes(dtype: DType) -> bool {
    dtype.numpy_kind() == b'V'
}

fn from_array(array: &Bound<'_, PyUntypedArray>, home: Home) -> PyResult<Tensor> {
    let (py, found) = (array.py(), array.dtype());
    // NumPy's own types have numbers below 256.
    let dtype = match found.num() {
        ..256 => {
            DType::from_numpy(found.kind(), found.itemsize()).filter(|it| !is_of_ml_dtypes(*it))
        }
        _ => {
            let name = found.typeobj().name()?;
            DType::ALL.iter().copied().find(|it| is_of_ml_dtypes(*it) && name == it.name())
        }
    };
    let spec = match dtype.filter(|dtype| dtype.size() == found.itemsize()) {
        Some(dtype) => Spec::new(dtype, array.shape()),
        None if (found.kind(), found.itemsize()) == (b'c', 8) && found.num() < 256 => {
            Spec::complex(array.shape())
        }
        None => {
            return Err(PyTypeError::new_err(format!("an array of the unsupported dtype {found}")));
        }
    };
    let spec = spec.map_err(Raise::raise)?.at_home(home);
    if !array.is_exact_instance_of::<PyUntypedArray>()
        && array.is_instance(&py.import("numpy.ma")?.getattr("MaskedArray")?)?
    {
        return Err(PyTypeError::new_err("a masked array, whose mask would be lost"));
    }
    let array = match array.is_c_contiguous() && found.is_native_byteorder() != Some(false) {
        true => array.clone(),
        false => plain_array(array, Some(&spec))?,
    };
    // SAFETY: the array is contiguous, and `spec` has its shape and the size of its elements.
    unsafe { borrow(&array, spec, (*array.as_array_ptr()).fields.data as usize) }
}

/// What is needed of PyTorch to read its tensors.
struct TorchTypes {
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    strided: Py<PyAny>,
    complex: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
}

impl TorchTypes {
    /// `None` unless the user has imported PyTorch.
    fn loaded(py: Python<'_>) -> PyResult<Option<&Self>> {
        static TORCH: PyOnceLock<TorchTypes> = PyOnceLock::new();
        if let Some(torch) = TORCH.get(py) {
            return Ok(Some(torch));
        }
        let Some(torch) = loaded_module(intern!(py, "torch"))? else { return Ok(None) };
        let dtype = |dtype: &DType| Some((torch.getattr(dtype.name()).ok()?.unbind(), *dtype));
        let found = Self {
            tensor: torch.getattr("Tensor")?.unbind(),
            parameter: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
            strided: torch.getattr("strided")?.unbind(),
            complex: torch.getattr("complex64")?.unbind(),
            dtypes: DType::ALL.iter().filter_map(dtype).collect(),
        };
        Ok(Some(TORCH.get_or_init(py, || found)))
    }

    /// Whether the elements of `tensor` lie in this process's memory, in order and as they are.
    fn is_plain(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let (py, class) = (tensor.py(), tensor.get_type());
        Ok((class.is(&self.tensor) || class.is(&self.parameter))
            && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.getattr(intern!(py, "layout"))?.is(&self.strided)
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?)
    }

    /// Borrows a `tensor` that is plain, and that stands for one on `device`.
    fn borrow(&self, tensor: &Bound<'_, PyAny>, device: Option<String>) -> PyResult<Tensor> {
        let py = tensor.py();
        let found = tensor.getattr(intern!(py, "dtype"))?;
        let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
        let spec = match self.dtypes.iter().find(|(known, _)| found.is(known)) {
            Some((_, dtype)) => Spec::new(*dtype, &shape),
            None if found.is(&self.complex) => Spec::complex(&shape),
            None => {
                return Err(PyTypeError::new_err(format!(
                    "a tensor of the unsupported dtype {found}"
                )));
            }
        };
        let spec = spec.map_err(Raise::raise)?.at_home(Home::Torch(device.map(Into::into)));
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        // SAFETY: both callers have checked `is_plain`, so the elements lie contiguously in this
        // process at `data_ptr`, and `spec` has their shape and dtype.
        unsafe { borrow(tensor, spec, address) }
    }
}

fn descriptor<'py>(py: Python<'py>, spec: &Spec) -> PyResult<Bound<'py, PyArrayDescr>> {
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len() + 1] =
        [const { PyOnceLock::new() }; _];
    let index = if spec.is_complex() { DType::ALL.len() } else { spec.dtype() as usize };
    let known = KNOWN[index].get_or_try_init(py, || {
        if is_of_ml_dtypes(spec.dtype()) {
            py.import("ml_dtypes")?;
        }
        PyArrayDescr::new(py, spec.outer_dtype()).map(Bound::unbind)
    })?;
    Ok(known.bind(py).clone())
}

/// The memory of an array that Rust filled.
#[pyclass(frozen, module = "redpoll._native")]
struct ArrayBuffer {
    bytes: Vec<u8>,
}

impl Drop for ArrayBuffer {
    fn drop(&mut self) {
        redpoll_sys::memory::recycle(std::mem::take(&mut self.bytes));
    }
}

/// An array that shares its elements with nothing else. Those of `data` are moved if they can be.
fn new_array<'py>(py: Python<'py>, spec: &Spec, data: Data) -> PyResult<Bound<'py, PyAny>> {
    let mut dimensions: Vec<_> =
        spec.outer_shape().iter().map(|n| *n as npyffi::npy_intp).collect();
    let (len, descriptor) = (data.len(), descriptor(py, spec)?);
    let (mut moved, copied) = match len < SMALL {
        true => (None, Some(data)),
        false => (Some(data.into_vec().map_err(Raise::raise)?), None),
    };
    let (address, flags) = moved
        .as_mut()
        .map_or((ptr::null_mut(), 0), |bytes| (bytes.as_mut_ptr(), npyffi::NPY_ARRAY_WRITEABLE));
    // SAFETY: a tensor's bytes fill its shape. NumPy takes over the descriptor, and then either
    // allocates `len` bytes, which nobody else sees yet, or uses `address`. The `ArrayBuffer` that
    // owns `address` becomes the array's base, so it lives as long as the array.
    unsafe {
        let raw = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            dimensions.len() as c_int,
            dimensions.as_mut_ptr(),
            ptr::null_mut(),
            address.cast(),
            flags,
            ptr::null_mut(),
        );
        let (array, raw) =
            (Bound::from_owned_ptr_or_err(py, raw)?, raw.cast::<npyffi::PyArrayObject>());
        if let Some(data) = copied.filter(|_| len > 0) {
            let elements = (*raw).fields.data.cast::<u8>();
            elements.write_bytes(0, len);
            data.read_at(0, std::slice::from_raw_parts_mut(elements, len)).map_err(Raise::raise)?;
        }
        if let Some(bytes) = moved {
            let memory = Bound::new(py, ArrayBuffer { bytes })?;
            if PY_ARRAY_API.PyArray_SetBaseObject(py, raw, memory.into_ptr()) < 0 {
                return Err(PyErr::fetch(py));
            }
        }
        Ok(array)
    }
}

/// `tensor` as an object of the library that it came from.
pub(crate) fn to_python(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    static ADOPT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static ADOPT_IN_JAX: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (spec, data) = tensor.into_parts();
    match spec.home() {
        Home::NumPy => new_array(py, &spec, data),
        Home::NumPyScalar => new_array(py, &spec, data)?.get_item(PyTuple::empty(py)),
        Home::Torch(device) => {
            // PyTorch takes the dtypes of `ml_dtypes` only as integers of their size.
            let (dtype, adopt) = (spec.dtype(), ADOPT.import(py, "redpoll._torch", "adopt")?);
            if !is_of_ml_dtypes(dtype) {
                return adopt.call1((new_array(py, &spec, data)?, py.None(), device.as_deref()));
            }
            let raw =
                Spec::new(if dtype.is_float8() { DType::I8 } else { DType::I16 }, spec.shape());
            adopt.call1((
                new_array(py, &raw.map_err(Raise::raise)?, data)?,
                dtype.name(),
                device.as_deref(),
            ))
        }
        Home::Jax => {
            ADOPT_IN_JAX.import(py, "redpoll._jax", "adopt")?.call1((new_array(py, &spec, data)?,))
        }
    }
}
