// Written by scripts/wgmma_operands.py. Inline PTX has no loops, so each width spells its operands out.
#pragma once

#define NEVE_BIND(AS, i) AS(d[i][0]), AS(d[i][1]), AS(d[i][2]), AS(d[i][3])
#define NEVE_BIND_8(AS) NEVE_BIND(AS, 0)
#define NEVE_BIND_16(AS) NEVE_BIND_8(AS), NEVE_BIND(AS, 1)
#define NEVE_BIND_24(AS) NEVE_BIND_16(AS), NEVE_BIND(AS, 2)
#define NEVE_BIND_32(AS) NEVE_BIND_24(AS), NEVE_BIND(AS, 3)
#define NEVE_BIND_40(AS) NEVE_BIND_32(AS), NEVE_BIND(AS, 4)
#define NEVE_BIND_48(AS) NEVE_BIND_40(AS), NEVE_BIND(AS, 5)
#define NEVE_BIND_56(AS) NEVE_BIND_48(AS), NEVE_BIND(AS, 6)
#define NEVE_BIND_64(AS) NEVE_BIND_56(AS), NEVE_BIND(AS, 7)
#define NEVE_BIND_72(AS) NEVE_BIND_64(AS), NEVE_BIND(AS, 8)
#define NEVE_BIND_80(AS) NEVE_BIND_72(AS), NEVE_BIND(AS, 9)
#define NEVE_BIND_88(AS) NEVE_BIND_80(AS), NEVE_BIND(AS, 10)
#define NEVE_BIND_96(AS) NEVE_BIND_88(AS), NEVE_BIND(AS, 11)
#define NEVE_BIND_104(AS) NEVE_BIND_96(AS), NEVE_BIND(AS, 12)
#define NEVE_BIND_112(AS) NEVE_BIND_104(AS), NEVE_BIND(AS, 13)
#define NEVE_BIND_120(AS) NEVE_BIND_112(AS), NEVE_BIND(AS, 14)
#define NEVE_BIND_128(AS) NEVE_BIND_120(AS), NEVE_BIND(AS, 15)
#define NEVE_BIND_136(AS) NEVE_BIND_128(AS), NEVE_BIND(AS, 16)
#define NEVE_BIND_144(AS) NEVE_BIND_136(AS), NEVE_BIND(AS, 17)
#define NEVE_BIND_152(AS) NEVE_BIND_144(AS), NEVE_BIND(AS, 18)
#define NEVE_BIND_160(AS) NEVE_BIND_152(AS), NEVE_BIND(AS, 19)
#define NEVE_BIND_168(AS) NEVE_BIND_160(AS), NEVE_BIND(AS, 20)
#define NEVE_BIND_176(AS) NEVE_BIND_168(AS), NEVE_BIND(AS, 21)
#define NEVE_BIND_184(AS) NEVE_BIND_176(AS), NEVE_BIND(AS, 22)
#define NEVE_BIND_192(AS) NEVE_BIND_184(AS), NEVE_BIND(AS, 23)
#define NEVE_BIND_200(AS) NEVE_BIND_192(AS), NEVE_BIND(AS, 24)
#define NEVE_BIND_208(AS) NEVE_BIND_200(AS), NEVE_BIND(AS, 25)
#define NEVE_BIND_216(AS) NEVE_BIND_208(AS), NEVE_BIND(AS, 26)
#define NEVE_BIND_224(AS) NEVE_BIND_216(AS), NEVE_BIND(AS, 27)
#define NEVE_BIND_232(AS) NEVE_BIND_224(AS), NEVE_BIND(AS, 28)
#define NEVE_BIND_240(AS) NEVE_BIND_232(AS), NEVE_BIND(AS, 29)
#define NEVE_BIND_248(AS) NEVE_BIND_240(AS), NEVE_BIND(AS, 30)
#define NEVE_BIND_256(AS) NEVE_BIND_248(AS), NEVE_BIND(AS, 31)

#define NEVE_SUMS_8 "%0, %1, %2, %3"
#define NEVE_SUMS_16 NEVE_SUMS_8 ", %4, %5, %6, %7"
#define NEVE_SUMS_24 NEVE_SUMS_16 ", %8, %9, %10, %11"
#define NEVE_SUMS_32 NEVE_SUMS_24 ", %12, %13, %14, %15"
#define NEVE_SUMS_40 NEVE_SUMS_32 ", %16, %17, %18, %19"
#define NEVE_SUMS_48 NEVE_SUMS_40 ", %20, %21, %22, %23"
#define NEVE_SUMS_56 NEVE_SUMS_48 ", %24, %25, %26, %27"
#define NEVE_SUMS_64 NEVE_SUMS_56 ", %28, %29, %30, %31"
#define NEVE_SUMS_72 NEVE_SUMS_64 ", %32, %33, %34, %35"
#define NEVE_SUMS_80 NEVE_SUMS_72 ", %36, %37, %38, %39"
#define NEVE_SUMS_88 NEVE_SUMS_80 ", %40, %41, %42, %43"
#define NEVE_SUMS_96 NEVE_SUMS_88 ", %44, %45, %46, %47"
#define NEVE_SUMS_104 NEVE_SUMS_96 ", %48, %49, %50, %51"
#define NEVE_SUMS_112 NEVE_SUMS_104 ", %52, %53, %54, %55"
#define NEVE_SUMS_120 NEVE_SUMS_112 ", %56, %57, %58, %59"
#define NEVE_SUMS_128 NEVE_SUMS_120 ", %60, %61, %62, %63"
#define NEVE_SUMS_136 NEVE_SUMS_128 ", %64, %65, %66, %67"
#define NEVE_SUMS_144 NEVE_SUMS_136 ", %68, %69, %70, %71"
#define NEVE_SUMS_152 NEVE_SUMS_144 ", %72, %73, %74, %75"
#define NEVE_SUMS_160 NEVE_SUMS_152 ", %76, %77, %78, %79"
#define NEVE_SUMS_168 NEVE_SUMS_160 ", %80, %81, %82, %83"
#define NEVE_SUMS_176 NEVE_SUMS_168 ", %84, %85, %86, %87"
#define NEVE_SUMS_184 NEVE_SUMS_176 ", %88, %89, %90, %91"
#define NEVE_SUMS_192 NEVE_SUMS_184 ", %92, %93, %94, %95"
#define NEVE_SUMS_200 NEVE_SUMS_192 ", %96, %97, %98, %99"
#define NEVE_SUMS_208 NEVE_SUMS_200 ", %100, %101, %102, %103"
#define NEVE_SUMS_216 NEVE_SUMS_208 ", %104, %105, %106, %107"
#define NEVE_SUMS_224 NEVE_SUMS_216 ", %108, %109, %110, %111"
#define NEVE_SUMS_232 NEVE_SUMS_224 ", %112, %113, %114, %115"
#define NEVE_SUMS_240 NEVE_SUMS_232 ", %116, %117, %118, %119"
#define NEVE_SUMS_248 NEVE_SUMS_240 ", %120, %121, %122, %123"
#define NEVE_SUMS_256 NEVE_SUMS_248 ", %124, %125, %126, %127"

// Each width, with the names of the operands that follow its sums.
#define NEVE_WGMMA_WIDTHS(X) \
  X(8, "%4", "%5", "%6", "%7", "%8", "%9", "%10") \
  X(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14") \
  X(24, "%12", "%13", "%14", "%15", "%16", "%17", "%18") \
  X(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22") \
  X(40, "%20", "%21", "%22", "%23", "%24", "%25", "%26") \
  X(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30") \
  X(56, "%28", "%29", "%30", "%31", "%32", "%33", "%34") \
  X(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38") \
  X(72, "%36", "%37", "%38", "%39", "%40", "%41", "%42") \
  X(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46") \
  X(88, "%44", "%45", "%46", "%47", "%48", "%49", "%50") \
  X(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54") \
  X(104, "%52", "%53", "%54", "%55", "%56", "%57", "%58") \
  X(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62") \
  X(120, "%60", "%61", "%62", "%63", "%64", "%65", "%66") \
  X(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70") \
  X(136, "%68", "%69", "%70", "%71", "%72", "%73", "%74") \
  X(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78") \
  X(152, "%76", "%77", "%78", "%79", "%80", "%81", "%82") \
  X(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86") \
  X(168, "%84", "%85", "%86", "%87", "%88", "%89", "%90") \
  X(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94") \
  X(184, "%92", "%93", "%94", "%95", "%96", "%97", "%98") \
  X(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102") \
  X(200, "%100", "%101", "%102", "%103", "%104", "%105", "%106") \
  X(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110") \
  X(216, "%108", "%109", "%110", "%111", "%112", "%113", "%114") \
  X(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118") \
  X(232, "%116", "%117", "%118", "%119", "%120", "%121", "%122") \
  X(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126") \
  X(248, "%124", "%125", "%126", "%127", "%128", "%129", "%130") \
  X(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
