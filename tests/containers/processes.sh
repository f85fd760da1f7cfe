# shellcheck shell=dash
# Containers as processes. Two run at a time where the case does not need the machine to itself.

memory=256M try compile compile </apps/hello.c >compile.txt &
try missing missing
try hog hog
try fault fault
try probe probe </apps/forged
wait
cat compile.txt

nsvsm container run /apps/serve --detach --name first --memory 128M >started &
nsvsm container run /apps/serve --detach --name second --memory 160M --cpus 2 --json >second.json
wait
echo "started=$(cat started)"
show second second.json
echo "sockets=$(cd /var/lib/nsvsm/containers/first && echo vsock_*)"
nsvsm container list --json >both.json
show both both.json
nsvsm container run /apps/serve --name first 2>taken.txt
echo "taken=$? $(cat taken.txt)"
nsvsm container remove first 2>busy.txt
echo "busy=$? $(cat busy.txt)"

until nsvsm container logs first 2>&1 | grep -q ready; do sleep 0.2; done
kill -USR1 "$(nsvsm container inspect first --json | sed -n 's/.*"pid": \([0-9]*\).*/\1/p')"
until nsvsm container logs first 2>&1 | grep -q 'signal 10'; do sleep 0.2; done
nsvsm container stop first --timeout 300
nsvsm container logs first >logs.out 2>logs.err
show logs-output logs.out
show logs-errors logs.err
kill -KILL "$(vmm_of second)"
nsvsm container logs second --follow >/dev/null 2>&1
nsvsm container list --json >ended.json
show ended ended.json
nsvsm container remove first second

# L1's own network is one address, with a name server and two web servers. The second listens on loopback.
ip link set lo up
tunctl -t outside >/dev/null
ip address add 10.9.9.1/24 dev outside
ip link set outside up
ip route add default via 10.9.9.254
echo nameserver 10.9.9.1 >/etc/resolv.conf
mkdir site && echo 'from the network' >site/index.html
/apps/meddler resolve 10.9.9.1 &
httpd -p 10.9.9.1:8080 -h site
httpd -p 127.0.0.1:8081 -h site
try network network >network.txt &
network=$!

echo inside | nsvsm run /apps/workload --stdin --memory 192M --out proof -- filter 5 >inside.out 2>inside.err
echo "inside-status=$?"
show inside-output inside.out
show inside-errors inside.err
echo "inside-files=$(cd proof && echo *)"
show inside-policy proof/policy.toml
yes | nsvsm run /apps/first --memory 192M >endless.out 2>endless.err
echo "endless-status=$?"
show endless-output endless.out
show endless-errors endless.err
wait $network
cat network.txt
echo "left=$(nsvsm container list | tail -n +2)$(nsvsm guest list | tail -n +2)"
