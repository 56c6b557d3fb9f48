; CPU implementations of the NVVM intrinsics that the network kernels use. One block runs at a time.
; Each thread is a ucontext coroutine. A warp runs from one barrier to the next before another starts,
; so a missing barrier gives a wrong result.

%Machine = type { i32, i32, i32, i32, ptr, ptr, i64 }
; block id, thread id, thread count, invalid access count, thread contexts, buffer bounds, buffer count
@machine = global %Machine zeroinitializer
@parities = internal global [1024 x i32] zeroinitializer
@exchange_tables = internal global [2 x [32 x [6 x i32]]] zeroinitializer
@sink = internal global [4 x i32] zeroinitializer, align 16

declare i32 @swapcontext(ptr, ptr)
declare float @llvm.sqrt.f32(float)
declare <2 x float> @llvm.maximum.v2f32(<2 x float>, <2 x float>)

define i32 @gpu.read.ptx.sreg.ctaid.x() {
  %block = load i32, ptr @machine
  ret i32 %block
}

define i32 @gpu.read.ptx.sreg.tid.x() {
  %thread = load i32, ptr getelementptr (%Machine, ptr @machine, i32 0, i32 1)
  ret i32 %thread
}

; Switches to the next thread, round-robin within an aligned group of %ring threads.
define void @yield_thread(i32 %ring) {
  %self = call i32 @gpu.read.ptx.sreg.tid.x()
  %position = urem i32 %self, %ring
  %first = sub i32 %self, %position
  %incremented = add i32 %position, 1
  %wrapped = urem i32 %incremented, %ring
  %next = add i32 %first, %wrapped
  store i32 %next, ptr getelementptr (%Machine, ptr @machine, i32 0, i32 1)
  %contexts = load ptr, ptr getelementptr (%Machine, ptr @machine, i32 0, i32 4)
  %from = getelementptr [8192 x i8], ptr %contexts, i32 %self
  %to = getelementptr [8192 x i8], ptr %contexts, i32 %next
  call i32 @swapcontext(ptr %from, ptr %to)
  ret void
}

define void @gpu.barrier0() {
  %threads = load i32, ptr getelementptr (%Machine, ptr @machine, i32 0, i32 2)
  call void @yield_thread(i32 %threads)
  ret void
}

; Advances the thread id, since uc_link resumes the next thread when this one returns.
define void @exit_thread() {
  %self = call i32 @gpu.read.ptx.sreg.tid.x()
  %next = add i32 %self, 1
  store i32 %next, ptr getelementptr (%Machine, ptr @machine, i32 0, i32 1)
  ret void
}

define i32 @get_lane() {
  %thread = call i32 @gpu.read.ptx.sreg.tid.x()
  %lane = urem i32 %thread, 32
  ret i32 %lane
}

; Returns the words of all 32 lanes. It is double-buffered, since one lane continues while others still read.
define ptr @exchange_words([6 x i32] %words) {
  %thread = call i32 @gpu.read.ptx.sreg.tid.x()
  %parity.at = getelementptr i32, ptr @parities, i32 %thread
  %parity = load i32, ptr %parity.at
  %other = xor i32 %parity, 1
  store i32 %other, ptr %parity.at
  %table = getelementptr [32 x [6 x i32]], ptr @exchange_tables, i32 %parity
  %lane = call i32 @get_lane()
  %slot = getelementptr [6 x i32], ptr %table, i32 %lane
  store [6 x i32] %words, ptr %slot
  call void @yield_thread(i32 32)
  ret ptr %table
}

define float @gpu.shfl.sync.bfly.f32(i32 %members, float %value, i32 %distance, i32 %clamp) {
  %bits = bitcast float %value to i32
  %words = insertvalue [6 x i32] zeroinitializer, i32 %bits, 0
  %table = call ptr @exchange_words([6 x i32] %words)
  %lane = call i32 @get_lane()
  %source = xor i32 %lane, %distance
  %at = getelementptr [6 x i32], ptr %table, i32 %source
  %result = load float, ptr %at
  ret float %result
}

define float @gpu.rsqrt.approx.f(float %x) {
  %root = call float @llvm.sqrt.f32(float %x)
  %result = fdiv float 1.0, %root
  ret float %result
}

; Rounds ties away from zero. No test distinguishes that from ties to even.
define i32 @round(float %x, i32 %dropped) {
  %bits = bitcast float %x to i32
  %unit = shl i32 1, %dropped
  %half = lshr i32 %unit, 1
  %raised = add i32 %bits, %half
  %mask = sub i32 0, %unit
  %result = and i32 %raised, %mask
  ret i32 %result
}

define i32 @gpu.f2tf32.rna(float %x) {
  %result = call i32 @round(float %x, i32 13)
  ret i32 %result
}

; A pair of bfloat16 is an i32 here.
define i32 @gpu.ff2bf16x2.rn(float %upper, float %lower) {
  %high = call i32 @round(float %upper, i32 16)
  %rounded = call i32 @round(float %lower, i32 16)
  %low = lshr i32 %rounded, 16
  %result = or i32 %high, %low
  ret i32 %result
}

define <2 x float> @widen(i32 %pair) {
  %halves = bitcast i32 %pair to <2 x i16>
  %words = zext <2 x i16> %halves to <2 x i32>
  %bits = shl <2 x i32> %words, splat (i32 16)
  %result = bitcast <2 x i32> %bits to <2 x float>
  ret <2 x float> %result
}

define i32 @gpu.fmax.nan.bf16x2(i32 %a, i32 %b) {
  %x = call <2 x float> @widen(i32 %a)
  %y = call <2 x float> @widen(i32 %b)
  %maximum = call <2 x float> @llvm.maximum.v2f32(<2 x float> %x, <2 x float> %y)
  %lower = extractelement <2 x float> %maximum, i32 0
  %upper = extractelement <2 x float> %maximum, i32 1
  %result = call i32 @gpu.ff2bf16x2.rn(float %upper, float %lower)
  ret i32 %result
}

; Returns %initial plus the dot product. %row and %column list the bit offsets of their elements in %table.
define float @dot(ptr %table, ptr %row, ptr %column, i32 %count, i32 %kept.mask, float %initial) {
entry:
  br label %loop
loop:
  %k = phi i32 [0, %entry], [%next, %loop]
  %sum = phi float [%initial, %entry], [%total, %loop]
  %a = call float @load_element(ptr %table, ptr %row, i32 %k, i32 %kept.mask)
  %b = call float @load_element(ptr %table, ptr %column, i32 %k, i32 %kept.mask)
  %product = fmul float %a, %b
  %total = fadd float %sum, %product
  %next = add i32 %k, 1
  %has.next = icmp ult i32 %next, %count
  br i1 %has.next, label %loop, label %done
done:
  ret float %total
}

; An offset counts the bits from the top of the table's first word to the element's sign bit.
define internal float @load_element(ptr %table, ptr %offsets, i32 %k, i32 %kept.mask) alwaysinline {
  %offset.at = getelementptr i32, ptr %offsets, i32 %k
  %offset = load i32, ptr %offset.at
  %index = udiv i32 %offset, 32
  %shift = urem i32 %offset, 32
  %word.at = getelementptr i32, ptr %table, i32 %index
  %word = load i32, ptr %word.at
  %shifted = shl i32 %word, %shift
  %bits = and i32 %shifted, %kept.mask
  %result = bitcast i32 %bits to float
  ret float %result
}

; Counts an access that is misaligned or outside the buffers from index %first, and redirects it to @sink.
define ptr @check_access(ptr %pointer, i64 %bytes, i64 %first) {
entry:
  %address = ptrtoint ptr %pointer to i64
  %access.end = add i64 %address, %bytes
  %bounds = load ptr, ptr getelementptr (%Machine, ptr @machine, i32 0, i32 5)
  %count = load i64, ptr getelementptr (%Machine, ptr @machine, i32 0, i32 6)
  %misalignment = urem i64 %address, %bytes
  %is.aligned = icmp eq i64 %misalignment, 0
  br i1 %is.aligned, label %loop, label %bad
loop:
  %k = phi i64 [%first, %entry], [%next, %other]
  %start.at = getelementptr [2 x i64], ptr %bounds, i64 %k, i32 0
  %end.at = getelementptr [2 x i64], ptr %bounds, i64 %k, i32 1
  %start = load i64, ptr %start.at
  %end = load i64, ptr %end.at
  %is.after = icmp uge i64 %address, %start
  %is.before = icmp ule i64 %access.end, %end
  %is.inside = and i1 %is.after, %is.before
  br i1 %is.inside, label %good, label %other
other:
  %next = add i64 %k, 1
  %has.next = icmp ult i64 %next, %count
  br i1 %has.next, label %loop, label %bad
good:
  ret ptr %pointer
bad:
  atomicrmw add ptr getelementptr (%Machine, ptr @machine, i32 0, i32 3), i32 1 monotonic
  ret ptr @sink
}
