@echo off
rem Opens the page. Each Python is really tried, since Windows has a python.exe that only opens its Store.
cd /d "%~dp0.."
for %%P in ("py -3.13" "py -3.12" "py -3.11" "py -3" "python") do (
    %%~P -c "import sys; sys.exit(sys.version_info < (3, 11))" >nul 2>&1 && (
        %%~P app.py %* || pause
        exit /b
    )
)
echo lowmem_ui needs Python 3.11 or newer. Install it from https://www.python.org/downloads/
echo or run: winget install Python.Python.3.13
echo Then double-click this file again.
pause
exit /b 1
