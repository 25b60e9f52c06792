// A libcuda.so that gives a program a green context of $SMS multiprocessors in place of the primary context, and leaves
// every other call to the driver. It changes no setting of the card. Needs CUDA 12.5 or later, and serves one GPU.
//
//   cc -shared -fPIC -I/usr/local/cuda/include fewer_sms.c -o FOLDER/libcuda.so -Wl,--no-as-needed -l:libcuda.so.1
//   SMS=48 LD_LIBRARY_PATH=FOLDER strata-run plan.sp --bench
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

static CUresult create(CUcontext* context, CUdevice device, unsigned multiprocessors) {
    CUdevResource whole, share;
    CUdevResourceDesc descriptor;
    CUgreenCtx green;
    unsigned shares = 1;
    CUresult status = cuDeviceGetDevResource(device, &whole, CU_DEV_RESOURCE_TYPE_SM);
    if (!status) {
        status = cuDevSmResourceSplitByCount(&share, &shares, &whole, NULL,
                                             CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, multiprocessors);
    }
    if (!status) status = cuDevResourceGenerateDesc(&descriptor, &share, 1);
    if (!status) status = cuGreenCtxCreate(&green, descriptor, device, CU_GREEN_CTX_DEFAULT_STREAM);
    if (!status) status = cuCtxFromGreenCtx(context, green);
    if (!status) fprintf(stderr, "held to %u of %u multiprocessors\n", share.sm.smCount, whole.sm.smCount);
    return status;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    static CUcontext only;
    const char* count = getenv("SMS");
    if (!count || atoi(count) < 1) {
        fputs("set SMS to a number of multiprocessors\n", stderr);
        return CUDA_ERROR_INVALID_VALUE;
    }
    const CUresult status = only ? CUDA_SUCCESS : create(&only, device, atoi(count));
    *context = only;
    return status;
}
