package flatgrad.conformance;

import java.lang.invoke.MethodType;
import java.lang.reflect.Array;
import java.lang.reflect.Constructor;
import java.lang.reflect.Executable;
import java.lang.reflect.Method;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.List;
import java.util.stream.Stream;

/** Calls the overload that suits the arguments best. Lists become arrays, and strings enum constants, as needed. */
final class Calls {
    private static final int NO_FIT = 1000;

    static Object construct(Class<?> type, List<Object> args) throws ReflectiveOperationException {
        var call = choose(Stream.of(type.getConstructors()), args, type.getName());
        return ((Constructor<?>) call.overload).newInstance(call.arguments());
    }

    static Object invoke(Class<?> type, Object target, String name, List<Object> args)
            throws ReflectiveOperationException {
        var overloads = Stream.of(type.getMethods()).filter(method -> method.getName().equals(name));
        var call = choose(overloads, args, type.getName() + "." + name);
        call.overload.setAccessible(true); // some builders inherit public methods from hidden classes
        return ((Method) call.overload).invoke(target, call.arguments());
    }

    private static Call choose(Stream<? extends Executable> overloads, List<Object> args, String name)
            throws NoSuchMethodException {
        return overloads
                .flatMap(overload -> Stream.of(new Call(overload, args), new Call(overload, packed(overload, args))))
                .filter(call -> call.cost() < NO_FIT)
                .min(Comparator.comparingInt(Call::cost).thenComparing(call -> call.overload.toString()))
                .orElseThrow(() -> new NoSuchMethodException(name + args));
    }

    /** The arguments with those of a variable-length parameter gathered in a list. */
    private static List<Object> packed(Executable overload, List<Object> args) {
        int fixed = overload.getParameterCount() - 1;
        if (!overload.isVarArgs() || args.size() < fixed) return args;
        var result = new ArrayList<>(args.subList(0, fixed));
        result.add(args.subList(fixed, args.size()));
        return result;
    }

    private record Call(Executable overload, List<Object> args) {
        int cost() {
            Class<?>[] types = overload.getParameterTypes();
            if (types.length != args.size()) return NO_FIT;
            int total = 0;
            for (int i = 0; i < types.length; i++) total += conversionCost(args.get(i), types[i]);
            return total;
        }

        Object[] arguments() {
            Object[] values = new Object[args.size()];
            Arrays.setAll(values, i -> convert(args.get(i), overload.getParameterTypes()[i]));
            return values;
        }
    }

    private static int conversionCost(Object value, Class<?> type) {
        Class<?> boxed = boxed(type);
        if (value == null) return type.isPrimitive() ? NO_FIT : 0;
        if (boxed.isInstance(value)) return 0;
        if (value instanceof Integer && boxed == Long.class) return 1;
        if (value instanceof Integer && boxed == Double.class) return 2;
        if (value instanceof String name && type.isEnum()) return constant(type, name) == null ? NO_FIT : 1;
        if (value instanceof String text && boxed == Character.class && text.length() == 1) return 1;
        if (value instanceof List<?> items && type.isArray()) {
            return 3 + items.stream().mapToInt(item -> conversionCost(item, type.getComponentType())).sum();
        }
        return NO_FIT;
    }

    private static Object convert(Object value, Class<?> type) {
        Class<?> boxed = boxed(type);
        if (value == null || boxed.isInstance(value)) return value;
        if (boxed == Long.class) return ((Number) value).longValue();
        if (boxed == Double.class) return ((Number) value).doubleValue();
        if (boxed == Character.class) return ((String) value).charAt(0);
        if (type.isEnum()) return constant(type, (String) value);
        List<?> items = (List<?>) value;
        Object array = Array.newInstance(type.getComponentType(), items.size());
        for (int i = 0; i < items.size(); i++) Array.set(array, i, convert(items.get(i), type.getComponentType()));
        return array;
    }

    private static Class<?> boxed(Class<?> type) {
        return MethodType.methodType(type).wrap().returnType();
    }

    private static Object constant(Class<?> type, String name) {
        return Stream.of(type.getEnumConstants()).filter(c -> ((Enum<?>) c).name().equals(name)).findAny().orElse(null);
    }
}
