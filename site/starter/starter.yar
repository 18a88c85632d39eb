// A starter rule set. It catches a few things that never belong in a data delivery.
// It is no substitute for a maintained rule set: put one in this folder, and keep it current.

rule eicar_test_file {
    meta:
        description = "the EICAR anti-virus test string"
    strings:
        // In hex, so that a scanner does not flag this file.
        $marker = { 45 49 43 41 52 2D 53 54 41 4E 44 41 52 44 2D 41 4E 54 49 56 49 52 55 53 2D 54 45 53 54 2D 46 49 4C 45 }
    condition:
        $marker
}

rule windows_executable {
    meta:
        description = "a Windows program or library"
    strings:
        $dos_stub = "This program cannot be run in DOS mode"
    condition:
        (uint16(0) == 0x5A4D and uint32(uint32(0x3C)) == 0x00004550) or $dos_stub
}

rule elf_executable {
    meta:
        description = "a Linux or Unix program or library"
    strings:
        $header = { 7F 45 4C 46 (01 | 02) (01 | 02) 01 ?? 00 00 00 00 00 00 00 00 }
    condition:
        uint32(0) == 0x464C457F or $header
}

rule macos_or_java_executable {
    meta:
        description = "a macOS program or a Java class"
    condition:
        uint32(0) == 0xFEEDFACE or uint32(0) == 0xFEEDFACF or uint32be(0) == 0xCAFEBABE
}

rule script {
    meta:
        description = "a shell, PowerShell, batch, PHP or browser script"
    strings:
        $any_interpreter = /#! ?\//
        $shell = /#! ?\/(usr\/)?(local\/)?bin\/(env|sh|bash|dash|zsh|python|perl)/
        $powershell = /powershell(\.exe)? [^\n]{0,60}-(enc|encodedcommand) / nocase ascii wide
        $batch = "@echo off" nocase
        $php = /<\?php\s/ nocase
        $browser = /<script[\s>]/ nocase
    condition:
        $any_interpreter at 0 or $batch at 0 or $shell or $powershell or $php or $browser
}

rule private_key {
    meta:
        description = "a private key"
    strings:
        $armoured = /-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY( BLOCK)?-----/ ascii wide
        $putty = "PuTTY-User-Key-File-"
        $with_content = /PRIVATE KEY( BLOCK)?-----[\r\n]+([A-Za-z-]+: [^\n]{1,100}\n){0,3}[\r\n]*[A-Za-z0-9+\/]{40}/
        $putty_with_content = /Private-Lines: [0-9]{1,3}\r?\n[A-Za-z0-9+\/]{40}/
    condition:
        // A program that reads keys has their first lines in it. So the key itself must follow in an ELF
        // or Windows program, and in a tar or ar archive, whose members are also scanned one by one.
        $with_content or $putty_with_content or (
            ($armoured or $putty) and uint32(0) != 0x464C457F and uint16(0) != 0x5A4D and
            uint32be(0) != 0x213C6172 and not (filesize > 512 and uint32be(257) == 0x75737461)
        )
}
