// The parts of SYCL and OpenCL that runtime.py needs, as C functions. Each returns null, or the text of its error.
// The sycl_ functions build all kernels, and run those of an XPU. The opencl_ functions run those of the CPU device.
#define CL_TARGET_OPENCL_VERSION 300
#include <cstring>
#include <dlfcn.h>
#include <mutex>
#include <sycl/backend/opencl.hpp>
#include <sycl/sycl.hpp>

namespace rtc = sycl::ext::oneapi::experimental;

// A function of the CPU driver itself. One that is called by its bare name goes through OpenCL's loader.
#define DRIVER(name) ([] { static auto found = reinterpret_cast<decltype(&name)>(in_driver(#name)); return found; }())

namespace {

using Bundle = sycl::kernel_bundle<sycl::bundle_state::executable>;
using Sink = void (*)(const void *bytes, size_t size);

struct CpuQueue {
  cl_device_id device;
  cl_context context;
  cl_command_queue commands;
  std::mutex launching; // A kernel holds its arguments from the time they are set until it is enqueued.
};

void *driver = nullptr;

void *in_driver(const char *name) {
  if (void *function = dlsym(driver, name))
    return function;
  throw std::runtime_error(std::string("The OpenCL driver has no ") + name);
}

template <class Body> const char *guarded(Body body) {
  static thread_local std::string text;
  try {
    body();
    return nullptr;
  } catch (const std::exception &error) {
    text = error.what();
    return text.c_str();
  }
}

void check(cl_int status, const char *call) {
  if (status != CL_SUCCESS)
    throw std::runtime_error(std::string(call) + " failed with OpenCL error " + std::to_string(status));
}

void save_machine_code(const Bundle &bundle, Sink sink) {
  for (cl_program program : sycl::get_native<sycl::backend::opencl>(bundle)) {
    size_t size;
    check(clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, nullptr), "clGetProgramInfo");
    std::vector<unsigned char> binary(size);
    unsigned char *data = binary.data();
    check(clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof data, &data, nullptr), "clGetProgramInfo");
    sink(data, size);
    clReleaseProgram(program);
  }
}

// The driver's own spelling of -foffload-fp32-prec-div and -foffload-fp32-prec-sqrt. SYCL translates those flags when
// it builds source. For SPIR-V it hands the options to the driver as they are.
const char *correct_rounding_option(sycl::backend backend) {
  if (backend == sycl::backend::ext_oneapi_level_zero)
    return "-ze-fp32-correctly-rounded-divide-sqrt";
  if (backend == sycl::backend::opencl)
    return "-cl-fp32-correctly-rounded-divide-sqrt";
  throw std::runtime_error("The SYCL target runs on Level Zero and OpenCL queues only.");
}

} // namespace

extern "C" {

const char *sycl_open_cpu(sycl::queue **queue) {
  auto rethrow = [](sycl::exception_list errors) { // the default handler terminates the process
    for (auto &error : errors)
      std::rethrow_exception(error);
  };
  return guarded([&] { *queue = new sycl::queue(sycl::cpu_selector_v, rethrow, sycl::property::queue::in_order{}); });
}

const char *sycl_describe(sycl::queue *queue, Sink sink) {
  return guarded([&] {
    namespace info = sycl::info::device;
    auto device = queue->get_device();
    auto text = device.get_info<info::name>() + " " + device.get_info<info::driver_version>();
    sink(text.data(), text.size());
  });
}

// Hands each image to the sink: as machine code, which only OpenCL queues give, or as SPIR-V.
const char *sycl_compile(sycl::queue *queue, const char *source, const char **flags, bool machine_code, Sink sink) {
  return guarded([&] {
    std::vector<std::string> options;
    while (*flags)
      options.push_back(*flags++);
    auto text = rtc::create_kernel_bundle_from_source(queue->get_context(), rtc::source_language::sycl, source);
    Bundle bundle = rtc::build(text, {queue->get_device()}, rtc::properties{rtc::build_options{options}});
    if (machine_code)
      return save_machine_code(bundle, sink);
    for (const auto &image : bundle) {
      auto spirv = image.ext_oneapi_get_backend_content();
      sink(spirv.data(), spirv.size());
    }
  });
}

const char *sycl_load(sycl::queue *queue, const std::byte *image, size_t size, Bundle **bundle) {
  return guarded([&] {
    std::vector<std::byte> bytes(image, image + size);
    auto spirv = rtc::create_kernel_bundle_from_source(queue->get_context(), rtc::source_language::spirv, bytes);
    rtc::build_options options{std::string(correct_rounding_option(queue->get_backend()))};
    *bundle = new Bundle(rtc::build(spirv, {queue->get_device()}, rtc::properties{options}));
  });
}

// Leaves `kernel` alone if the image has none of that name.
const char *sycl_find(Bundle *bundle, const char *name, sycl::kernel **kernel) {
  return guarded([&] {
    if (bundle->ext_oneapi_has_kernel(name))
      *kernel = new sycl::kernel(bundle->ext_oneapi_get_kernel(name));
  });
}

// `words` holds the global and the local range, then the pointers, then the integers.
const char *sycl_launch(sycl::queue *queue, sycl::kernel *kernel, int64_t *words, int pointers, int count, bool wait) {
  return guarded([&] {
    sycl::nd_range<2> range(sycl::range<2>(words[0], words[1]), sycl::range<2>(words[2], words[3]));
    const int64_t *args = words + 4;
    auto event = queue->submit([&](sycl::handler &handler) {
      for (int i = 0; i < pointers; ++i)
        handler.set_arg(i, reinterpret_cast<void *>(args[i]));
      for (int i = pointers; i < count; ++i)
        handler.set_arg(i, int64_t{args[i]});
      handler.parallel_for(range, *kernel);
    });
    if (wait)
      event.wait_and_throw();
  });
}

// Opens the driver at `path` directly. OpenCL's loader and SYCL each list the drivers once in a process, so neither
// can be shown the CPU device after torch has asked them for an XPU.
const char *opencl_open_cpu(const char *path, CpuQueue **queue) {
  return guarded([&] {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
      throw std::runtime_error(dlerror());
    driver = library;
    cl_platform_id platform;
    cl_device_id device;
    cl_int status;
    check(DRIVER(clGetPlatformIDs)(1, &platform, nullptr), "clGetPlatformIDs");
    check(DRIVER(clGetDeviceIDs)(platform, CL_DEVICE_TYPE_CPU, 1, &device, nullptr), "clGetDeviceIDs");
    cl_context context = DRIVER(clCreateContext)(nullptr, 1, &device, nullptr, nullptr, &status);
    check(status, "clCreateContext");
    cl_command_queue commands = DRIVER(clCreateCommandQueueWithProperties)(context, device, nullptr, &status);
    check(status, "clCreateCommandQueueWithProperties");
    *queue = new CpuQueue{device, context, commands};
  });
}

// The functions below take the same arguments as their sycl_ namesakes. An image is machine code.

const char *opencl_describe(CpuQueue *queue, Sink sink) {
  return guarded([&] {
    for (cl_device_info what : {CL_DEVICE_NAME, CL_DRIVER_VERSION}) {
      char text[1024];
      check(DRIVER(clGetDeviceInfo)(queue->device, what, sizeof text, text, nullptr), "clGetDeviceInfo");
      sink(text, std::strlen(text));
    }
  });
}

const char *opencl_load(CpuQueue *queue, const unsigned char *image, size_t size, cl_program *program) {
  return guarded([&] {
    cl_int status;
    *program = DRIVER(clCreateProgramWithBinary)(queue->context, 1, &queue->device, &size, &image, nullptr, &status);
    check(status, "clCreateProgramWithBinary");
    check(DRIVER(clBuildProgram)(*program, 1, &queue->device, "", nullptr, nullptr), "clBuildProgram");
  });
}

const char *opencl_find(cl_program program, const char *name, cl_kernel *kernel) {
  return guarded([&] {
    cl_int status;
    cl_kernel found = DRIVER(clCreateKernel)(program, name, &status);
    if (status == CL_INVALID_KERNEL_NAME)
      return;
    check(status, "clCreateKernel");
    *kernel = found;
  });
}

const char *opencl_launch(CpuQueue *queue, cl_kernel kernel, int64_t *words, int pointers, int count, bool wait) {
  return guarded([&] {
    // OpenCL numbers the dimensions of a range from the fastest, and SYCL from the slowest.
    size_t global[] = {size_t(words[1]), size_t(words[0])}, local[] = {size_t(words[3]), size_t(words[2])};
    const int64_t *args = words + 4;
    std::lock_guard lock(queue->launching);
    for (int i = 0; i < pointers; ++i)
      check(DRIVER(clSetKernelArgSVMPointer)(kernel, i, reinterpret_cast<void *>(args[i])), "clSetKernelArgSVMPointer");
    for (int i = pointers; i < count; ++i)
      check(DRIVER(clSetKernelArg)(kernel, i, sizeof args[i], &args[i]), "clSetKernelArg");
    check(DRIVER(clEnqueueNDRangeKernel)(queue->commands, kernel, 2, nullptr, global, local, 0, nullptr, nullptr),
          "clEnqueueNDRangeKernel");
    if (wait)
      check(DRIVER(clFinish)(queue->commands), "clFinish");
  });
}
}
