; An XLA FFI handler that runs @part(arguments, results, k) for each k along its first result's first axis.
; The structures mirror jaxlib/include/xla/ffi/api/c_api.h, in version 0.3, up to the last field that is read here.
; XLA rejects a handler whose API version it does not support, and the handler checks XLA's version on each call.

%Buffers = type { i64, ptr, i64, ptr, ptr }                 ; size, extension, count, types, buffers
%Buffer = type { i64, ptr, i32, ptr, i64, ptr }             ; size, extension, dtype, data, rank, dims
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers } ; size, extension, api, context, stage, args, results
%Extension = type { i64, i32, ptr, ptr }                    ; size, type, next, metadata
%Version = type { i64, ptr, i32, i32 }                      ; size, extension, major, minor
%Metadata = type { i64, %Version, i32 }                     ; size, version, traits
%Api = type { i64, ptr, %Version, ptr, [18 x ptr] }         ; size, extension, version, internal, functions

; Threads claim parts until none is left. A worker may start after the call has returned, so the
; job is heap-allocated and reference-counted.
%Job = type { i64, i64, i64, i64, ptr, ptr }                ; claimed, finished, refcount, parts, arguments, results

@mismatch = internal constant [49 x i8] c"the kernel does not support this XLA FFI version\00"

declare ptr @malloc(i64)
declare void @free(ptr)
declare i64 @llvm.smin.i64(i64, i64)

define internal %Buffer @buffer(ptr %buffers, i64 %index) {
  %list.at = getelementptr %Buffers, ptr %buffers, i32 0, i32 4
  %list = load ptr, ptr %list.at
  %entry.at = getelementptr ptr, ptr %list, i64 %index
  %entry = load ptr, ptr %entry.at
  %buffer = load %Buffer, ptr %entry
  ret %Buffer %buffer
}

; Returns the address of a 32-bit word in one of the arguments or results.
define internal ptr @word(ptr %buffers, i64 %index, i64 %offset) {
  %buffer = call %Buffer @buffer(ptr %buffers, i64 %index)
  %data = extractvalue %Buffer %buffer, 3
  %word = getelementptr i32, ptr %data, i64 %offset
  ret ptr %word
}

define internal void @run_parts(ptr %job) {
entry:
  %finished = getelementptr %Job, ptr %job, i32 0, i32 1
  %fixed.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %fixed = load { i64, ptr, ptr }, ptr %fixed.at
  %parts = extractvalue { i64, ptr, ptr } %fixed, 0
  %arguments = extractvalue { i64, ptr, ptr } %fixed, 1
  %results = extractvalue { i64, ptr, ptr } %fixed, 2
  br label %claim
claim:
  %part = atomicrmw add ptr %job, i64 1 monotonic
  %is.left = icmp slt i64 %part, %parts
  br i1 %is.left, label %run, label %done
run:
  call void @part(ptr %arguments, ptr %results, i64 %part)
  atomicrmw add ptr %finished, i64 1 release
  br label %claim
done:
  ret void
}

define internal void @release_job(ptr %job) {
entry:
  %refcount = getelementptr %Job, ptr %job, i32 0, i32 2
  %before = atomicrmw sub ptr %refcount, i64 1 acq_rel
  %is.last = icmp eq i64 %before, 1
  br i1 %is.last, label %last, label %done
last:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}

define internal void @run_worker(ptr %job) {
  call void @run_parts(ptr %job)
  call void @release_job(ptr %job)
  ret void
}

; Calls the API function at %index with { size, no extension, context, %first, %second } and
; returns whether it succeeded. Both thread pool functions take this structure.
define internal i1 @call_api(ptr %frame, i32 %index, ptr %first, ptr %second) {
entry:
  %arguments = alloca { i64, ptr, ptr, ptr, ptr }
  %call = load %Frame, ptr %frame
  %api = extractvalue %Frame %call, 2
  %context = extractvalue %Frame %call, 3
  %with.context = insertvalue { i64, ptr, ptr, ptr, ptr } { i64 40, ptr null, ptr null, ptr null, ptr null }, ptr %context, 2
  %with.first = insertvalue { i64, ptr, ptr, ptr, ptr } %with.context, ptr %first, 3
  %filled = insertvalue { i64, ptr, ptr, ptr, ptr } %with.first, ptr %second, 4
  store { i64, ptr, ptr, ptr, ptr } %filled, ptr %arguments
  %function.at = getelementptr %Api, ptr %api, i32 0, i32 4, i32 %index
  %function = load ptr, ptr %function.at
  %error = call ptr %function(ptr %arguments)
  %succeeded = icmp eq ptr %error, null
  ret i1 %succeeded
}

; Returns whether the major version matches, and the frame and the API are at least as large as declared here.
define internal i1 @is_compatible(ptr %frame) {
  %call = load { i64, ptr, ptr }, ptr %frame
  %frame.size = extractvalue { i64, ptr, ptr } %call, 0
  %api.at = extractvalue { i64, ptr, ptr } %call, 2
  %api.size = load i64, ptr %api.at
  %major.at = getelementptr %Api, ptr %api.at, i32 0, i32 2, i32 2
  %major = load i32, ptr %major.at
  %has.version = icmp eq i32 %major, 0
  %has.frame = icmp uge i64 %frame.size, ptrtoint (ptr getelementptr (%Frame, ptr null, i32 1) to i64)
  %has.api = icmp uge i64 %api.size, ptrtoint (ptr getelementptr (%Api, ptr null, i32 1) to i64)
  %has.sizes = and i1 %has.frame, %has.api
  %is.compatible = and i1 %has.version, %has.sizes
  ret i1 %is.compatible
}

define ptr @handler(ptr %frame) {
entry:
  %threads.at = alloca i64
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %is.plain = icmp eq ptr %extension, null
  br i1 %is.plain, label %check, label %extended
extended:
  %type.at = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type.at
  %is.metadata = icmp eq i32 %type, 1
  br i1 %is.metadata, label %report.metadata, label %check
report.metadata:
  %metadata.at = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  store %Version { i64 24, ptr null, i32 0, i32 3 }, ptr %version
  %traits = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits
  ret ptr null
check:
  %is.compatible = call i1 @is_compatible(ptr %frame)
  br i1 %is.compatible, label %execute, label %reject
reject:
  %reason = alloca { i64, ptr, ptr, i32 } ; size, extension, message, code: a failed precondition
  store { i64, ptr, ptr, i32 } { i64 28, ptr null, ptr @mismatch, i32 9 }, ptr %reason
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %create.at = getelementptr %Api, ptr %api, i32 0, i32 4, i32 0 ; Error_Create
  %create = load ptr, ptr %create.at
  %error = call ptr %create(ptr %reason)
  ret ptr %error
execute:
  %arguments = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %results = getelementptr %Frame, ptr %frame, i32 0, i32 6
  %first = call %Buffer @buffer(ptr %results, i64 0)
  %dims = extractvalue %Buffer %first, 5
  %parts = load i64, ptr %dims
  %with.parts = insertvalue %Job { i64 0, i64 0, i64 1, i64 0, ptr null, ptr null }, i64 %parts, 3
  %with.arguments = insertvalue %Job %with.parts, ptr %arguments, 4
  %filled = insertvalue %Job %with.arguments, ptr %results, 5
  %job = call ptr @malloc(i64 64)
  store %Job %filled, ptr %job
  %finished = getelementptr %Job, ptr %job, i32 0, i32 1
  %refcount = getelementptr %Job, ptr %job, i32 0, i32 2
  store i64 1, ptr %threads.at
  call i1 @call_api(ptr %frame, i32 12, ptr %threads.at, ptr null) ; ThreadPool_NumThreads
  %threads = load i64, ptr %threads.at
  %worker.count = call i64 @llvm.smin.i64(i64 %threads, i64 %parts)
  br label %spawn
spawn:
  %workers = phi i64 [1, %execute], [%more, %schedule]
  %needs.worker = icmp slt i64 %workers, %worker.count
  br i1 %needs.worker, label %schedule, label %join
schedule:
  %more = add i64 %workers, 1
  atomicrmw add ptr %refcount, i64 1 monotonic
  call i1 @call_api(ptr %frame, i32 11, ptr @run_worker, ptr %job) ; ThreadPool_Schedule
  br label %spawn
join:
  call void @run_parts(ptr %job)
  br label %wait
wait: ; Waits only for parts that are already running, so a busy pool cannot cause a deadlock.
  %count = load atomic i64, ptr %finished acquire, align 8
  %is.done = icmp eq i64 %count, %parts
  br i1 %is.done, label %done, label %wait
done:
  call void @release_job(ptr %job)
  ret ptr null
}

attributes #0 = { noinline nounwind }
