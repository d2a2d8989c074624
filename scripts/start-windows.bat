@echo off
rem Opens the page. Where no Python fits, it fetches one into .uv, in lowmem_ui's folder, and changes nothing outside.
setlocal
pushd "%~dp0.."
rem Otherwise Python's install manager would answer the search below by installing one for the whole account.
set "PYTHON_MANAGER_AUTOMATIC_INSTALL=false"

call :find_python
if defined FOUND goto start

if "%PROCESSOR_ARCHITECTURE%%PROCESSOR_ARCHITEW6432%"=="x86" goto is_32_bit
for /f "eol=# tokens=1-3" %%A in (scripts\fetched-python.txt) do call :read_line %%A %%B %%C
if not defined LOWMEM_PYPI_FILES set "LOWMEM_PYPI_FILES=https://files.pythonhosted.org"
rem Windows has had curl and tar since 2018. They are named in full, since Git's tar cannot read a zip file.
set "TOOLS=%SystemRoot%\System32"

echo No Python here fits, so Python %WANTED% is fetched into the folder .uv. This happens once.
if exist .uv\tool rmdir /s /q .uv\tool
mkdir .uv\tool
set "PROBLEM=This folder cannot be written. Move it to a place of your own, and start again."
if not exist .uv\tool goto cannot_fetch

set "PROBLEM=uv, which fetches Python, could not be downloaded, for the reason above. Start again to retry."
set "ADDRESS=%LOWMEM_PYPI_FILES%/%WHEEL%"
"%TOOLS%\curl.exe" --fail --location --retry 2 --progress-bar --output .uv\tool\uv.zip "%ADDRESS%"
if "%ERRORLEVEL%"=="0" goto check
rem Unlike curl, PowerShell uses the proxy that is set in Windows's settings.
"%TOOLS%\WindowsPowerShell\v1.0\powershell.exe" -NoProfile -Command "$ProgressPreference = 'SilentlyContinue'; Invoke-WebRequest -UseBasicParsing $env:ADDRESS -OutFile .uv\tool\uv.zip"
if not "%ERRORLEVEL%"=="0" goto cannot_fetch
if not exist .uv\tool\uv.zip goto cannot_fetch

:check
set "PROBLEM=The download of uv is not the file expected, so it was not run. Start again to retry."
"%TOOLS%\certutil.exe" -hashfile .uv\tool\uv.zip SHA256 >.uv\tool\checksum.txt
set "MATCHES="
for /f %%H in (.uv\tool\checksum.txt) do if /i "%%H"=="%CHECKSUM%" set "MATCHES=yes"
if not defined MATCHES goto cannot_fetch

set "PROBLEM=uv could not be unpacked, for the reason above. That needs 200 MB of free disk."
"%TOOLS%\tar.exe" -xf .uv\tool\uv.zip -C .uv\tool
if not "%ERRORLEVEL%"=="0" goto cannot_fetch
del .uv\tool\uv.zip
for /d %%D in (.uv\tool\uv-*.data) do set "FETCHER=%%D\scripts\uv.exe"

set "PROBLEM=Python could not be fetched, for the reason above. Start again to retry."
"%FETCHER%" python install cpython-%WANTED%-windows-x86_64-none --install-dir "%CD%\.uv\python" --reinstall --no-bin --no-registry --no-config --no-cache --system-certs
rem The search decides, since uv also reports a failure where only its link to the new folder could not be made.
call :find_python
if not defined FOUND goto cannot_fetch

:start
%FOUND% app.py %*
if "%ERRORLEVEL%"=="0" goto done
goto stop

:is_32_bit
echo torch has no build for this computer. It needs 64-bit Windows.
goto stop

:cannot_fetch
echo %PROBLEM%
echo Or install Python 3.13 yourself, from https://www.python.org/downloads/

:stop
pause
popd
exit /b 1

:done
popd
exit /b 0

:read_line
if "%1"=="python" set "WANTED=%2"
if "%1"=="windows-x86_64-none" set "CHECKSUM=%2"
if "%1"=="windows-x86_64-none" set "WHEEL=%3"
exit /b

:find_python
set "FOUND="
for /d %%D in (.uv\python\cpython-3.*.*-none) do call :try %%D\python.exe
for %%V in (3.13 3.12 3.11 3.14) do call :try py -%%V
call :try python
exit /b

rem Each Python is really run, since Windows has a python.exe that only opens its Store.
rem pyenv's python is a batch file, which needs `call` to come back.
:try
if defined FOUND exit /b
call %* scripts\supported.py >nul 2>&1 <nul
if "%ERRORLEVEL%"=="0" set "FOUND=%*"
exit /b
